"""PPO on CartPole, with the learner on a GPU.

python examples/rllib_ppo.py [DEVICE_IDS]
"""

import sys

from ray.rllib.algorithms.ppo import PPOConfig

import raygpu

if __name__ == "__main__":
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .training(lr=0.001, train_batch_size_per_learner=2000, minibatch_size=250, num_epochs=4)
        .debugging(seed=0)
    )
    algorithm = raygpu.GpuAlgorithm(config, resources={"device_ids": sys.argv[1:] or None})
    for _ in range(5):
        print(f"Return: {algorithm.train()['env_runners']['episode_return_mean']:.1f}")
    algorithm.stop()
