optimizer: Adam
learning_rate: 0.02
options: {weight_decay: 0.05}
