"""Kinds of world. Each call draws every parameter afresh, and the logging policy covers the other."""

import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Categorical, Dirichlet, Normal

from scripts.calibration.worlds import Outcome, Policy, World

Function = Callable[[Tensor], Tensor]


def finite() -> World:
    """A table, whose state is logged as its number."""
    states, actions, noise = random.randint(8, 60), random.randint(2, 5), random.uniform(0, 1)
    reached = torch.randint(states, (states, actions, random.randint(2, 5)))
    pay, ends = torch.randn(states, actions) + _level(), random.choice([0, 0.1]) * torch.rand(states)
    wanted, logged = torch.randn(2, states, actions)
    first = torch.randperm(states)[: random.randint(1, states)]
    odds = Dirichlet(torch.ones(reached.shape)).sample().cumsum(-1)[..., :-1]

    def step(state: Tensor, action: Tensor) -> Outcome:
        s, size = state[:, 0].long(), len(state)
        after = reached[s, action, (odds[s, action] < torch.rand(size, 1)).sum(1)]
        return after[:, None].float(), pay[s, action] + noise * torch.randn(size), torch.rand(size) < ends[s]

    return World(
        lambda n: first[torch.randint(len(first), (n, 1))].float(),
        step,
        *_choosing(lambda s: logged[s[:, 0].long()], lambda s: wanted[s[:, 0].long()]),
        *_discount_and_limit(),
    )


def clinic() -> World:
    """Treatment until discharge, which pays 1, or death. Columns: illness, traits, and irrelevant ones."""
    traits, idle, treatments = random.randint(2, 4), random.randint(2, 12), random.randint(2, 4)
    effect, noise, size = _smooth(1 + traits, treatments), random.uniform(0.25, 0.5), 1 + traits
    habit, potency = _smooth(size, treatments), random.uniform(0.1, 0.25)

    def start(n: int) -> Tensor:
        return torch.cat([torch.rand(n, 1) - 0.5, torch.randn(n, traits + idle)], 1)

    def step(state: Tensor, action: Tensor) -> Outcome:
        illness = state[:, 0] - potency * _taken(effect(state[:, :size]).tanh(), action)
        illness = illness + noise * torch.randn(len(state))
        measured = torch.randn(len(state), idle // 2)
        after = torch.cat([illness[:, None], state[:, 1 : -(idle // 2)], measured], 1)
        return after, (illness < -1).float(), illness.abs() > 1

    return World(
        start,
        step,
        *_choosing(lambda s: habit(s[:, :size]), lambda s: effect(s[:, :size]) + habit(s[:, :size])),
        gamma=1.0,
        time_limit=1000,
    )


def subscribers() -> World:
    """Monthly offers. Columns: a loyalty that isn't logged, use, age in months, a plan, and traits."""
    offers, traits, horizon = random.randint(6, 16), random.randint(1, 5), random.choice([6, 12, 24])
    appeal, habit = _smooth(3 + traits, offers), _smooth(3 + traits, offers)
    cost, mix, churn = 0.4 * torch.rand(offers), random.uniform(0.2, 0.7), random.uniform(-3, -2)

    def start(n: int) -> Tensor:
        loyalty, use = torch.randn(2, n, 1)
        plan = torch.randint(3, (n, 1))
        return torch.cat([loyalty, use + mix * loyalty, torch.zeros(n, 1), plan, torch.randn(n, traits)], 1)

    def seen(columns: Tensor) -> Tensor:
        return torch.cat([columns[:, :1], columns[:, 1:2] / horizon, columns[:, 2:]], 1)

    def step(state: Tensor, action: Tensor) -> Outcome:
        (loyalty, use, age, plan), n = state[:, :4].T, len(state)
        pull = _taken(appeal(seen(state[:, 1:])), action)
        use = 0.6 * use + 0.3 * pull + 0.4 * mix * loyalty + 0.5 * torch.randn(n)
        leaves = torch.rand(n) < (churn - 0.5 * use - mix * loyalty).sigmoid()
        paid = (1 + plan / 2) * ~leaves - cost[action] + 0.2 * torch.randn(n).exp()
        return torch.cat([torch.stack([loyalty, use, age + 1], 1), state[:, 3:]], 1), paid, leaves

    return World(
        start,
        step,
        *_choosing(lambda s: habit(seen(s)), lambda s: appeal(seen(s)) - 2 * cost),
        gamma=random.choice([0.97, 1.0]),
        time_limit=horizon,
        horizon=horizon,
        hidden=1,
    )


def bandit() -> World:
    """One decision, which pays a click or a noisy amount."""
    columns, arms, clicks = random.randint(2, 12), random.randint(2, 10), random.random() < 0.5
    worth, habit, level = _smooth(columns, arms), _smooth(columns, arms), _level()

    def step(state: Tensor, action: Tensor) -> Outcome:
        mean = _taken(worth(state), action)
        reward = (mean - 1).sigmoid().bernoulli() if clicks else level + mean + torch.randn_like(mean)
        return state, reward, torch.ones(len(state), dtype=torch.bool)

    logger, policy = _choosing(habit, lambda s: worth(s) + habit(s))
    return World(lambda n: torch.randn(n, columns), step, logger, policy, gamma=1.0, time_limit=1)


def machine() -> World:
    """A few settings steer a noisy process that never ends."""
    columns, settings, noise = random.randint(2, 6), random.randint(2, 4), random.uniform(0.3, 0.7)
    decay, push, level = _stable(columns, 0.5, 0.85), 0.3 * torch.randn(settings, columns), _level()
    output, habit = _smooth(columns, settings), _smooth(columns, settings)

    def step(state: Tensor, action: Tensor) -> Outcome:
        reward = level + _taken(output(state), action) + noise * torch.randn(len(state))
        return state @ decay + push[action] + noise * torch.randn_like(state), reward, _never(state)

    return World(lambda n: torch.randn(n, columns), step, *_choosing(habit, output), *_discount_and_limit())


def linear() -> World:
    """Noisy linear dynamics, with a quadratic cost."""
    columns, controls, noise = random.randint(2, 6), random.randint(1, 3), random.uniform(0.2, 0.5)
    decay, push = _stable(columns, 0.5, 0.9), 0.4 * torch.randn(controls, columns)
    goal, effort, level = 0.5 * torch.randn(columns), random.uniform(0, 0.5), 1 + _level()

    def step(state: Tensor, action: Tensor) -> Outcome:
        after = state @ decay + action @ push + noise * torch.randn_like(state)
        return (
            after,
            level - (after - goal).square().mean(1) - effort * action.square().mean(1),
            _never(state),
        )

    steering = _steering(lambda s: (goal - s @ decay) @ push.T)
    return World(lambda n: 0.7 * torch.randn(n, columns), step, *steering, *_discount_and_limit())


def smooth() -> World:
    """Coupled pendulums with hardly any noise, which a model can predict closely. Angles, then speeds."""
    joints, tick, noise = random.randint(1, 3), random.uniform(0.15, 0.3), random.uniform(0, 0.002)
    gravity, friction = 0.8 + torch.rand(joints), random.uniform(0.4, 0.9)
    goal, coupling, level = 0.4 * torch.randn(joints), random.uniform(0, 0.4), _level()

    def step(state: Tensor, action: Tensor) -> Outcome:
        angle, speed = state.chunk(2, 1)
        force = action - gravity * angle.sin() - 0.3 * angle + coupling * (angle.roll(1, 1) - angle).sin()
        speed = speed + tick * (force - friction * speed) + noise * torch.randn_like(speed)
        reward = level + (2 * (angle - goal)).cos().mean(1) - 0.1 * action.square().mean(1)
        return torch.cat([angle + tick * speed, speed], 1), reward, _never(state)

    steering = _steering(lambda s: 2 * goal - s[:, :joints] - 0.5 * s[:, joints:])
    return World(lambda n: 0.6 * torch.randn(n, 2 * joints), step, *steering, *_discount_and_limit())


def balance() -> World:
    """Gusts push an unstable body about, and the episode ends when it tips. Some columns are noise."""
    axes, idle, gust = random.randint(1, 3), random.randint(0, 6), random.uniform(0.12, 0.25)
    growth, power, sway = random.uniform(0.9, 1.1), random.uniform(0.2, 0.4), _smooth(axes, axes)

    def dressed(tilt: Tensor) -> Tensor:
        return torch.cat([tilt, torch.randn(len(tilt), idle)], 1)

    def step(state: Tensor, action: Tensor) -> Outcome:
        tilt = state[:, :axes]
        tilt = growth * tilt + 0.05 * sway(tilt) + power * action + gust * torch.randn_like(tilt)
        return dressed(tilt), 1 - 0.3 * action.square().mean(1) + 0.3 * tilt[:, 0], tilt.abs().amax(1) > 1

    steering = _steering(lambda s: -s[:, :axes])
    return World(lambda n: dressed(torch.rand(n, axes) - 0.5), step, *steering, *_discount_and_limit())


def tutor() -> World:
    """Each lesson trains some skills, best where it suits their level. A tired pupil may give up."""
    skills, lessons, idle = random.randint(2, 4), random.randint(3, 6), random.randint(0, 4)
    trains, difficulty = Dirichlet(torch.ones(lessons, skills) / 2).sample(), 0.7 * torch.randn(lessons)
    habit, pace, fading = _smooth(1 + skills, lessons), random.uniform(0.3, 0.7), random.uniform(0.8, 0.93)

    def suits(state: Tensor) -> Tensor:
        return (-(state[:, 1 : 1 + skills] @ trains.T - difficulty).square()).exp()

    def step(state: Tensor, action: Tensor) -> Outcome:
        tiredness, skill, fit = state[:, 0], state[:, 1 : 1 + skills], _taken(suits(state), action)
        passed = (2 * ((skill * trains[action]).sum(1) - difficulty[action])).sigmoid().bernoulli()
        skill = fading * skill + pace * fit[:, None] * trains[action] + 0.2 * torch.randn_like(skill)
        tiredness = 0.7 * tiredness + 0.6 * (0.5 - passed) + 0.3 * torch.randn_like(tiredness)
        after = torch.cat([tiredness[:, None], skill, state[:, 1 + skills :]], 1)
        return after, passed * (1 + fit), torch.rand(len(state)) < (tiredness - 3).sigmoid()

    choosing = _choosing(lambda s: habit(s[:, : 1 + skills]), lambda s: 3 * suits(s))
    return World(lambda n: 0.6 * torch.randn(n, 1 + skills + idle), step, *choosing, *_discount_and_limit())


def fishery() -> World:
    """Stocks regrow by chance, and more effort catches more of them. Columns: log stocks, and a log price."""
    stocks, noise, cost = random.randint(1, 3), random.uniform(0.1, 0.25), random.uniform(0.1, 0.4)
    growth, rivalry = 0.3 + 0.4 * torch.rand(stocks), random.uniform(0, 0.3)

    def step(state: Tensor, action: Tensor) -> Outcome:
        stock, price, effort = state[:, :-1].exp(), state[:, -1:], 0.5 * (1.5 * action).sigmoid()
        left = stock * (1 - effort)
        crowding = (1 - rivalry) * left + rivalry * left.roll(1, 1)
        after = torch.cat([(left + 0.05).log() + growth * (1 - crowding), 0.7 * price], 1)
        earned = 4 * (price.exp() * stock * effort - cost * effort).mean(1)
        return after + noise * torch.randn_like(after), earned, _never(state)

    steering = _steering(lambda s: s[:, :-1] + s[:, -1:] + 0.3)
    return World(lambda n: 0.4 * torch.randn(n, stocks + 1), step, *steering, *_discount_and_limit())


KINDS = {
    kind.__name__: kind for kind in (finite, clinic, subscribers, bandit, machine, linear, smooth, balance)
}
HELD_OUT = {kind.__name__: kind for kind in (tutor, fishery)}  # Never used for tuning.


def _choosing(habit: Function, preference: Function) -> tuple[Policy, Policy]:
    """A logging policy that tries every action, and a greedy or soft policy, from scores of the actions."""
    exploration, sharpness, is_greedy = random.uniform(0.3, 0.8), random.uniform(1, 3), random.random() < 0.6

    def logger(state: Tensor) -> Categorical:
        chances = habit(state).softmax(1)
        return Categorical((1 - exploration) * chances + exploration / chances.shape[1], validate_args=False)

    def policy(state: Tensor) -> Tensor | Categorical:
        scores = preference(state)
        return scores.argmax(1) if is_greedy else Categorical(logits=sharpness * scores, validate_args=False)

    return logger, policy


def _steering(direction: Function) -> tuple[Policy, Policy]:
    """A policy that pushes in a direction, and a logging policy that does so less firmly and with noise."""
    gain, firmness, spread = random.uniform(0.5, 2), random.uniform(0.3, 0.9), random.uniform(0.4, 0.7)
    bound, tremble = random.choice([1.0, torch.inf]), random.choice([0, 0, 0.1])

    def push(state: Tensor) -> Tensor:
        return 0.7 * (gain * direction(state)).tanh()

    def logger(state: Tensor) -> Tensor:
        return torch.normal(firmness * push(state), spread).clamp(-bound, bound)

    return logger, (lambda state: Normal(push(state), tremble, validate_args=False)) if tremble else push


def _smooth(inputs: int, outputs: int) -> Function:
    """A random function, part linear and part wavy, with values of about 1."""
    slope, waves = torch.randn(inputs, outputs), random.uniform(0.7, 2) * torch.randn(inputs, 8)
    phase, heights, wavy = 6.3 * torch.rand(8), torch.randn(8, outputs) / 2, random.uniform(0.3, 0.9)
    slope, waves = slope / inputs**0.5, waves / inputs**0.5
    return lambda x: (1 - wavy) * x @ slope + wavy * (x @ waves + phase).sin() @ heights


def _stable(size: int, least: float, most: float) -> Tensor:
    """A slight rotation that shrinks each direction by a factor between these."""
    turn = 0.3 * torch.randn(size, size)
    return torch.linalg.matrix_exp(turn - turn.T) * torch.empty(size).uniform_(least, most)


def _discount_and_limit() -> tuple[float, int]:
    gamma = random.choice([0.8, 0.9, 0.95, 0.97])
    return gamma, max(round(random.uniform(1, 2.5) / (1 - gamma)), 12)


def _level() -> float:
    """A constant in the rewards. Without one, a value may be near 0."""
    return random.choice([0, random.uniform(0.5, 2)])


def _taken(values: Tensor, action: Tensor) -> Tensor:
    return values.gather(1, action[:, None])[:, 0]


def _never(state: Tensor) -> Tensor:
    return torch.zeros(len(state), dtype=torch.bool)
