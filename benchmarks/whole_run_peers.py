"""Stable-Baselines3's algorithms with the sizes of ours, on the CPU, each over ``VecNormalize``."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import whole_run_loops as loops
from tutorials import ppo_mps, sac


def build_env(name: str, seed: int, norm_reward: bool = False) -> VecNormalize:
    """One env with normalised observations."""
    return VecNormalize(make_vec_env(name, seed=seed), norm_reward=norm_reward)


def build_ppo(options: ppo_mps.Options) -> PPO:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # The tutorial's last is short too.
        return PPO(
            "MlpPolicy",
            build_env(ppo_mps.ENV, options.seed, norm_reward=True),  # The tutorial scales its rewards too.
            learning_rate=options.lr,
            n_steps=options.frames_per_batch,
            batch_size=options.sub_batch_size,
            n_epochs=options.epochs,
            gamma=options.gamma,
            gae_lambda=options.lmbda,
            clip_range=options.clip_epsilon,
            ent_coef=options.entropy_coeff,
            max_grad_norm=options.max_grad_norm,
            policy_kwargs={"net_arch": list(options.hidden)},
            seed=options.seed,
            device="cpu",
        )


def build_sac(options: sac.Options) -> SAC:
    return SAC(
        "MlpPolicy",
        build_env(options.env, options.seed),
        learning_rate=options.lr,
        buffer_size=options.buffer_size,
        learning_starts=options.random_frames,
        batch_size=options.batch_size,
        tau=options.tau,
        gamma=options.gamma,
        policy_kwargs={"net_arch": list(options.hidden)},
        seed=options.seed,
        device="cpu",
    )


def build_td3() -> TD3:
    env = build_env(loops.TD3_ENV, 0)
    zeros = np.zeros_like(env.action_space.sample())
    return TD3("MlpPolicy", env, action_noise=NormalActionNoise(zeros, zeros + loops.NOISE), seed=0, device="cpu")


def build_dqn() -> DQN:
    epsilon: dict[str, Any] = {"exploration_initial_eps": loops.EPSILON, "exploration_final_eps": loops.EPSILON}
    return DQN("MlpPolicy", build_env(loops.DQN_ENV, 0), **epsilon, seed=0, device="cpu")


def train_and_evaluate(model: BaseAlgorithm, name: str, options: ppo_mps.Options | sac.Options) -> float:
    """The mean return of episodes without exploration, on the env seed that the tutorials evaluate on."""
    trained: Any = model.learn(options.total_frames).get_vec_normalize_env()
    env = build_env(name, options.seed + 1_000_000)
    env.obs_rms, env.training = trained.obs_rms, False
    returns: Any = evaluate_policy(model, env, options.eval_episodes, return_episode_rewards=True)[0]
    return float(sum(returns) / len(returns))
