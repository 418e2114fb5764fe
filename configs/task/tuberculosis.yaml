questions:
  - {name: illness, answers: [normal, tuberculosis], positive: tuberculosis}
synonyms:
  normal: [no finding, no findings, healthy]
  tuberculosis: [tb, ptb, pulmonary tuberculosis, active tuberculosis, active tb, tb positive]
  non-tuberculosis: [non-tb, no tb, not tb, tb negative]
# How reports name it. docs/report-text.md explains the notation.
phrases:
  tuberculosis:
    present: [tuberculous, tuberculoma, koch/koch's]
    ignore:
      - old/healed/prior/previous/treated/inactive/latent/remote ... tuberculosis/tuberculous/tb/ptb/koch/koch's
      - non-tuberculous
      - tb test/screening/exposure/contact
