"""Section 5 of the BET paper, on SMAX's two stalkers against a spine crawler. It needs the smax extra."""

from collections import defaultdict

import numpy as np

import whyrl

TASK = "smax-2s-vs-1sc"
ENV = "whyrl/SMAX2sVs1sc-v0"

episodes = whyrl.record(TASK, seeds=range(25), workers=1)
result = whyrl.distill(episodes, TASK, max_bones=16, baselines=False, workers=1)
bet = result.bet
feature_names = result.test.observation.names
action_names = result.test.action.labels

# A bone is a prototype state for one action. Its traits are the feature ranges that distinguish it.
print("Behaviour: for each action, the bone that covers most decisions")
bones_by_action = defaultdict(list)
for bone in sorted(bet.bones_, key=lambda bone: -bone.share):
    bones_by_action[action_names[bone.action]].append(bone)
for action_name, bones in bones_by_action.items():
    ranges = [f"{feature_names[feature]} {low:.2f} to {high:.2f}" for feature, low, high in bones[0].traits]
    print(f"  {action_name} ({sum(bone.share for bone in bones):.0%}): {', '.join(ranges)}")

# Risk is the probability that small observation noise changes the action.
episode = result.test[0]  # one stalker's steps in a held-out battle
risks, alternative_actions, _ = bet.confusion(episode.states, episode.masks, episode.actions)
print(f"Error-prone moments of {episode.name}")
for step in np.sort(np.argsort(-risks)[:4]):
    action, alternative = episode.actions[step], alternative_actions[step]
    print(f"  step {step}: {action_names[action]}, or {action_names[alternative]} (risk {risks[step]:.2f})")

# Find a small change to the observation that stops the riskiest attack, and check it on the agent.
attack_steps = np.flatnonzero(episode.actions == action_names.index("attack enemy_0"))
step = attack_steps[risks[attack_steps].argmax()]
with whyrl.Simulator(whyrl.load_agent(TASK), ENV, workers=1) as simulator:
    (perturbation,) = bet.perturb(episode.states[[step]], episode.masks[[step]], whyrl.Teacher(simulator))
deltas = perturbation.state - episode.states[step]
top_features = np.argsort(-np.abs(deltas / bet.space_.scale))[:3]
changes = ", ".join(f"{feature_names[feature]} {deltas[feature]:+.3f}" for feature in top_features)
print(f"Perturbation at step {step}: {perturbation.size:.2f} standard deviations, mostly {changes}")
print(
    f"  {action_names[perturbation.before]} becomes {action_names[perturbation.after]}; "
    f"confirmed on the agent: {perturbation.confirmed}"
)
