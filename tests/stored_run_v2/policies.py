import torch


def right(obs):
    return (obs[:, 0] > -1).long()


def coin(obs):
    return torch.randint(2, (len(obs),))


def push(obs):
    return 0.5 * torch.tanh(obs[:, :1])
