questions:
  - {name: illness, answers: [normal, sick], positive: sick}
  - {name: infection, given: sick, answers: [pneumonia, covid-19], positive: covid-19}
synonyms:
  normal: [no finding, no findings, healthy]
  pneumonia: [viral pneumonia, bacterial pneumonia, non-covid pneumonia]
  covid-19: [covid, sars-cov-2, covid-19 pneumonia, covid pneumonia, covid-19 positive]
  non-covid: [non-covid-19, not covid, not covid-19, no covid, covid-19 negative]
# In one film's list, pneumonia beside COVID-19 is the same disease.
includes:
  covid-19: [pneumonia]
