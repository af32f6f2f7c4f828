"""The game as it is written: Q̂ = argmin over Q of max over w of the mean of w·δ, with w = c·tanh(g).

Both players are networks. The critic has no δ² term, so all that it learns comes through the adversary.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from deep_minmax.estimators.neural_game import ADVERSARY_MOMENTUM, ADVERSARY_RATE, NeuralGame
from deep_minmax.estimators.settings import Minimax
from deep_minmax.fitting.critics import residual_of
from deep_minmax.fitting.fit import Fit
from deep_minmax.fitting.problem import Batch, Problem
from deep_minmax.learning.networks import Sign
from deep_minmax.learning.objectives import damping, minimax_loss
from deep_minmax.learning.optimizers import Player

# A saturated tanh stops learning, and weighs a rare, large δ, such as a fall's, like any other.
LOGIT_PENALTY = 20.0
RIDGE = 1e-3  # On the adversary's last layer, as a share of its features' mean square.


def fit(settings: Minimax, problem: Problem) -> list[Fit]:
    game, c = NeuralGame(settings, problem, rollouts=()), settings.weight_bound
    # With gradients through Q(s′), the critic spreads a small δ along π's whole path, where it adds up.

    def loss(batch: Batch, _: int) -> Tensor:
        delta = residual_of(game.critic, game.target, batch)
        respond(game.sign, batch.pair, delta)
        g = game.sign.logit(batch.pair)
        w = c * g.tanh()
        critic_loss = minimax_loss(w.detach(), delta)
        adversary_loss = -minimax_loss(w, delta.detach()) + c * LOGIT_PENALTY * damping(g)
        return critic_loss + adversary_loss

    critic = game.critics.preconditioned_player(settings.learning_rate, game.target)
    adversary = Player(game.sign, ADVERSARY_RATE, ADVERSARY_MOMENTUM)
    return game.trained(loss, {"critic": critic, "sign": adversary}).fits()


@torch.no_grad()
def respond(sign: Sign, pair: Tensor, delta: Tensor) -> None:
    """Move the adversary's last layer to its best response on a batch, by one Newton step from g = 0.

    By gradient steps alone it answers the critic's earlier errors, and the two circle the saddle point.
    """
    features = pad(sign.features(pair), (0, 1), value=1.0).double()
    gram = features.mT @ features
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    diagonal += RIDGE * diagonal.mean(-1, keepdim=True)
    slope = features.mT @ delta.double()[..., None]
    layer = torch.cholesky_solve(slope, torch.linalg.cholesky_ex(gram)[0]) / LOGIT_PENALTY
    sign.weights[-1].copy_(layer[:, :-1])
    sign.biases[-1].copy_(layer[:, -1:])
