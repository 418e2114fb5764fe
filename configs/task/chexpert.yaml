# The observations of CheXpert (Irvin et al., 2019), less "No Finding", which is the absence of the others.
findings: [enlarged cardiomediastinum, cardiomegaly, lung opacity, lung lesion, edema, consolidation, pneumonia,
           atelectasis, pneumothorax, effusion, pleural other, fracture, support devices]
synonyms:
  effusion: [pleural effusion]
  edema: [oedema, pulmonary edema, pulmonary oedema]
  lung opacity: [airspace opacity]
