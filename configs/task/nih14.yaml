# The findings of the NIH Clinical Center's ChestX-ray14 (Wang et al., 2017).
findings: [atelectasis, cardiomegaly, effusion, infiltration, mass, nodule, pneumonia, pneumothorax, consolidation,
           edema, emphysema, fibrosis, pleural thickening, hernia]
synonyms:
  effusion: [pleural effusion]
  infiltration: [infiltrate]
  edema: [oedema, pulmonary edema, pulmonary oedema]
  fibrosis: [pulmonary fibrosis]
  hernia: [hiatal hernia, hiatus hernia]
