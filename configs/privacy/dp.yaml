mode: dp
epsilon: 8
