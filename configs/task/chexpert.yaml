# The observations of CheXpert (Irvin et al., 2019), less "No Finding", which is the absence of the others.
findings: [enlarged cardiomediastinum, cardiomegaly, lung opacity, lung lesion, edema, consolidation, pneumonia,
           atelectasis, pneumothorax, effusion, pleural other, fracture, support devices]
synonyms:
  effusion: [pleural effusion]
  edema: [oedema, pulmonary edema, pulmonary oedema]
  lung opacity: [airspace opacity]
# How reports name each finding. A finding that nih14.yaml also has takes its phrases from there.
phrases:
  enlarged cardiomediastinum:
    present:
      - mediastinum/mediastinal/cardiomediastinum/cardiomediastinal ... enlarged/widened/wide/widening
      - mediastinal/cardiomediastinal enlargement
      - enlarged/widened/wide mediastinum/mediastinal/cardiomediastinal
      - enlargement/widening of ... mediastinum/mediastinal/cardiomediastinal
    uncertain: [prominent mediastinum/mediastinal, prominence of ... mediastinum, mediastinal prominence]
    absent: [mediastinum/mediastinal/cardiomediastinal ... normal/unremarkable, normal ... mediastinum/mediastinal/cardiomediastinal]
    ignore: [enlarged mediastinal lymph/node]
  lung opacity:
    present:
      - opacity/opacities/opacification/opacified/shadowing/haziness/infiltrate/infiltration
      - consolidation/consolidative/atelectasis/atelectatic
      - air-space disease/process
      - ground-glass
      - patchy/hazy/streaky/linear/focal/nodular density/densities
      - increased/coarse/prominent interstitial/reticular marking
    absent: [lung ... clear, clear lung]
  lung lesion:
    present:
      - nodule/mass/mass-like/tumor/tumour/neoplasm/carcinoma/metastasis/metastases
      - nodular ... opacity/opacities/density/densities/lesion/shadow/focus/foci
      - lung/pulmonary/cavitary/cavitating/coin/spiculated/lobe lesion
    ignore:
      - mass effect
      - body/bone/bony/osseous/muscle/breast/thyroid/neck/skin/wall/mediastinal mass/nodule/tumor/tumour/metastasis/metastases
  pleural other:
    present:
      - thickened/thickening ... pleura/pleural/fissure
      - pleura/pleural/fissure/fissural ... thickened/thickening
      - pleural plaque/scar/scarring/calcification/cap/capping/mass
      - pleuro-parenchymal scar/scarring
      - fibrothorax
  fracture:
    present: [fractured, fx, broken rib, compression/wedge deformity/deformities]
    ignore: [wire/lead/catheter fracture, fractured/fracture ... wire/lead/catheter, wire/lead ... fractured]
  support devices:
    present:
      - tube/catheter/drain/cannula/pacemaker/pacer/defibrillator/stent/tracheostomy/port-a-cath/mediport/swan-ganz
      - ett/ngt/picc/cvc/icd/aicd/lvad/iabp
      - central/venous/arterial/jugular/ij/subclavian/dialysis/hickman line
      - chest/venous/infusion port
      - pacing wire/lead/device
      - cardiac/support/assist device
      - prosthetic/mechanical ... valve
      - valve prosthesis/replacement
      - balloon pump
