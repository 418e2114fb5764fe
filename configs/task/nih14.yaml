# The findings of the NIH Clinical Center's ChestX-ray14 (Wang et al., 2017).
findings: [atelectasis, cardiomegaly, effusion, infiltration, mass, nodule, pneumonia, pneumothorax, consolidation,
           edema, emphysema, fibrosis, pleural thickening, hernia]
synonyms:
  effusion: [pleural effusion]
  infiltration: [infiltrate]
  edema: [oedema, pulmonary edema, pulmonary oedema]
  fibrosis: [pulmonary fibrosis]
  hernia: [hiatal hernia, hiatus hernia]
# How reports name each finding, beside its name and synonyms. docs/report-text.md explains the notation.
phrases:
  atelectasis:
    present: [atelectases, atelectatic, collapse, collapsed, airless]
    ignore:
      - vertebra/vertebrae/vertebral/wedge/endplate/compression ... collapse/collapsed
      - collapse/collapsed ... vertebra/vertebrae/vertebral/endplate
  cardiomegaly:
    present:
      - enlarged/large/big/globular/dilated heart/cardiac/cardiomediastinal/cardio-pericardial
      - heart/cardiac/cardiomediastinal/cardio-pericardial ... enlarged/enlargement
      - enlargement/increase of/in ... heart/cardiac/cardiomediastinal/cardio-pericardial
      - heart/cardiac size/silhouette/shadow increased
      - heart/cardiac size/silhouette/shadow is/has/appears/remains increased/large
      - heart/cardiac size/silhouette/shadow is/has/appears slightly/mildly/moderately/markedly increased
      - heart/cardiac size/silhouette/shadow slightly/mildly/moderately/markedly increased
      - heart is/appears/remains large/big/dilated
      - heart ... slightly/mildly/moderately/markedly/very large
      - heart is/appears/remains/has ... increased in size
      - increased heart/cardiac size/silhouette/shadow/diameter
      - increased/raised/enlarged cardio-thoracic/ctr
      - cardio-thoracic/ctr ... increased/raised/enlarged
      - ventricular/atrial/biventricular/chamber enlargement
      - enlarged left/right ventricle/atrium
    uncertain:
      - borderline heart/cardiac
      - heart/cardiac ... borderline
      - heart/cardiac ... normal to/or ... enlarged
      - prominent heart/cardiac
      - heart/cardiac size/silhouette/shadow ... prominent
    absent: [heart/cardiac/cardiomediastinal ... normal/unremarkable, normal ... heart/cardiac/cardiomediastinal]
    ignore:
      - enlarged/prominent pulmonary/central/main/hila/hilar/hilum/aorta/lymph/thyroid/left/right
      - enlargement of ... pulmonary/hila/hilum/aorta/thyroid
      - hilar/aortic/nodal/thyroid enlargement
      - cardiac fat
  effusion:
    present:
      - pleural fluid/collection
      - pleural and/or pericardial effusion
      - fluid ... pleural/costophrenic
      - subpulmonic fluid
      - hydrothorax/hemothorax/haemothorax/chylothorax/empyema/hydro-pneumothorax/hemo-pneumothorax/haemo-pneumothorax
    ignore: [pericardial/joint/shoulder/glenohumeral effusion, old/prior/previous empyema/hemothorax/haemothorax]
  infiltration:
    present: [infiltrative, infiltrated]
  mass:
    present: [mass-like, tumor/tumour/neoplasm/carcinoma]
    ignore: [mass effect, body/bone/muscle/breast/thyroid/neck/abdominal/renal mass, wall mass]
  nodule:
    present: [micro-nodule/micro-nodular/nodularity, coin/nodular lesion]
    uncertain: [nodular ... opacity/opacities/density/densities/shadow/focus/foci]
    ignore: [thyroid/skin/breast/subcutaneous nodule, interstitial/reticular nodular ... opacity/opacities/density/densities]
    explained:
      - artifact*/artefact*/summation/superimpos*/overlap*/confluence/composite
      - nipple/vessel/rib/osteophyte/costochondral/scar/scarring/granuloma*/calcification
      - bone island
  pneumonia:
    present: [broncho-pneumonia, pneumonic, infection, infectious, infective]
    ignore:
      - granulomatous/urinary/tract/wound/previous/prior/old/remote/healed infection
      - old/healed/remote pneumonia
      - usual/nonspecific interstitial pneumonia
  pneumothorax:
    present:
      - pneumothoraces/ptx/hydro-pneumothorax/hydro-pneumothoraces/hemo-pneumothorax/haemo-pneumothorax
      - pleural air/gas
      - air/gas in/within ... pleural space/cavity
  consolidation:
    present: [consolidative, consolidated, air-space disease, air bronchogram]
  edema:
    present: [edematous/oedematous, kerley]
    uncertain: [congestive/heart/cardiac/ventricular failure, chf/ccf]
    ignore:
      - tissue/subcutaneous/wall/peripheral/leg/ankle/extremity/pedal/laryngeal/glottic/subglottic/cerebral/marrow/breast edema/oedema
      - edema/oedema of/in/within ... tissue/wall/neck/leg/arm
  emphysema:
    present: [emphysematous, bulla/bullae/bullous]
    ignore:
      - subcutaneous/surgical/tissue/wall/mediastinal emphysema
      - emphysema of/in/within/along/over ... tissue/wall/neck
  fibrosis:
    present: [fibrotic, honeycomb*, fibro-calcific/fibro-nodular, interstitial lung disease]
    ignore: [cystic fibrosis]
  pleural thickening:
    present:
      - thickened/thickening ... pleura/pleural/fissure
      - pleura/pleural/fissure/fissural ... thickened/thickening
      - pleural plaque/scar/scarring/cap/capping
      - apical/biapical cap/capping/thickening
  hernia:
    present: [herniation/herniated, intrathoracic stomach]
    ignore: [disc/disk herniation, herniated disc/disk, inguinal/umbilical/ventral hernia, hernia repair]
