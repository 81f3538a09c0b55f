"""Stable-Baselines3's algorithms with the sizes of ours. Vector observations go through ``VecNormalize``."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.wrappers import DtypeObservation
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import whole_run_loops as loops
from tutorials import ppo_mps, sac

if TYPE_CHECKING:
    from tutorials import atari_dqn


def build_env(name: str, seed: int, device: str = "cpu", norm_reward: bool = False) -> VecNormalize:
    """One env with normalised observations. SB3's buffers take the space's dtype, and MPS has no float64."""
    wrapper: Any = (lambda env: DtypeObservation(env, np.float32)) if device.startswith("mps") else None
    return VecNormalize(make_vec_env(name, seed=seed, wrapper_class=wrapper), norm_reward=norm_reward)


def build_ppo(options: ppo_mps.Options, device: str = "cpu") -> PPO:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")  # The tutorial's last is short too.
        warnings.filterwarnings("ignore", "You are trying to run PPO on the GPU")
        return PPO(
            "MlpPolicy",
            build_env(ppo_mps.ENV, options.seed, device, norm_reward=True),  # The tutorial scales its rewards too.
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
            device=device,
        )


def build_sac(options: sac.Options, device: str = "cpu") -> SAC:
    return SAC(
        "MlpPolicy",
        build_env(options.env, options.seed, device),
        learning_rate=options.lr,
        buffer_size=options.buffer_size,
        learning_starts=options.random_frames,
        batch_size=options.batch_size,
        tau=options.tau,
        gamma=options.gamma,
        policy_kwargs={"net_arch": list(options.hidden)},
        seed=options.seed,
        device=device,
    )


def build_td3(device: str) -> TD3:
    env = build_env(loops.TD3_ENV, 0, device)
    zeros = np.zeros_like(env.action_space.sample())
    return TD3("MlpPolicy", env, action_noise=NormalActionNoise(zeros, zeros + loops.NOISE), seed=0, device=device)


def build_dqn(device: str) -> DQN:
    epsilon: dict[str, Any] = {"exploration_initial_eps": loops.EPSILON, "exploration_final_eps": loops.EPSILON}
    return DQN("MlpPolicy", build_env(loops.DQN_ENV, 0, device), **epsilon, seed=0, device=device)


def build_atari_dqn(options: atari_dqn.Options, device: str) -> DQN:
    """Its default network is the tutorial's. It has no double DQN, and so runs that network once less an update."""
    from tutorials import atari_dqn

    return DQN(
        "CnnPolicy",
        atari_dqn.build_game(options.game),
        learning_rate=options.lr,
        buffer_size=options.buffer_size,
        learning_starts=options.random_frames - options.frames_per_batch,
        batch_size=options.batch_size,
        train_freq=options.frames_per_batch,
        gradient_steps=options.updates_per_batch,
        target_update_interval=options.target_interval * options.frames_per_batch // options.updates_per_batch,
        seed=options.seed,
        device=device,
    )


def train_and_evaluate(model: BaseAlgorithm, name: str, options: ppo_mps.Options | sac.Options) -> float:
    """The mean return of episodes without exploration, on the env seed that the tutorials evaluate on."""
    trained: Any = model.learn(options.total_frames).get_vec_normalize_env()
    env = build_env(name, options.seed + 1_000_000)
    env.obs_rms, env.training = trained.obs_rms, False
    returns: Any = evaluate_policy(model, env, options.eval_episodes, return_episode_rewards=True)[0]
    return float(sum(returns) / len(returns))
