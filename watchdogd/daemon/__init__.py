"""The running daemon: it joins sensors, policy, actions and evidence in one loop that never waits."""
