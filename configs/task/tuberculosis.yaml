questions:
  - {name: illness, answers: [normal, tuberculosis], positive: tuberculosis}
synonyms:
  normal: [no finding, no findings, healthy]
  tuberculosis: [tb, ptb, pulmonary tuberculosis, active tuberculosis, active tb, tb positive]
  non-tuberculosis: [non-tb, no tb, not tb, tb negative]
