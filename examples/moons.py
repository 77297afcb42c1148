"""Figure 2 of the BET paper: bones and risk on three classes of 100 points each.

It needs the `torch` extra. Run: python examples/moons.py [OUTPUT.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

import whyrl

# Two interleaved half circles, and a third that interleaves with the second.
two_moons, two_moon_labels = make_moons(200, noise=0.1, random_state=0)
third_moon, _ = make_moons((100, 0), noise=0.1, random_state=1)
states = np.vstack([two_moons, third_moon + np.array([2.3, 0])])
actions = np.concatenate([two_moon_labels, np.full(100, 2)])

bet = whyrl.BET(max_bones=12, noise=0.1).fit(states, actions)
print(f"{bet.size_} bones, agreement {bet.score(states, actions):.1%}")

colors = np.array(["#0072b2", "#e69f00", "#009e73"])
figure = Figure(figsize=(10, 3), layout="constrained")
bone_axes, risk_axes = figure.subplots(1, 2, sharey=True)
bone_axes.scatter(*states.T, c=colors[actions], s=10, alpha=0.5, linewidths=0)
for bone in bet.bones_:
    marker_size = 60 + 900 * bone.share
    bone_axes.scatter(*bone.state, c=colors[bone.action], s=marker_size, marker="X", edgecolors="black")
bone_axes.set_title("Bones, sized by the decisions that they cover")

x, y = np.meshgrid(*np.linspace(states.min(axis=0), states.max(axis=0), 200).T)
risk = bet.risk(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
figure.colorbar(risk_axes.pcolormesh(x, y, risk, cmap="Reds", vmin=0), label="risk")
risk_axes.scatter(*states.T, c=colors[actions], s=10, linewidths=0)
risk_axes.set_title("Error-prone areas")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "moons.png", dpi=100)
