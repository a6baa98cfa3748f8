"""The documented stream and iteration in plain NumPy float64. It shares no code with the engine."""

import numpy as np

MASK = 0xFFFFFFFF


def philox(key, counter):
    k0, k1 = map(int, key)
    x0, x1, x2, x3 = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for _ in range(10):
        left, right = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        x0, x1, x2, x3 = (right >> 32) ^ x1 ^ k0, right & MASK, (left >> 32) ^ x3 ^ k1, left & MASK
        k0, k1 = (k0 + 0x9E3779B9) & MASK, (k1 + 0xBB67AE85) & MASK
    return x0, x1, x2, x3


def box_muller(radial, angular):
    radius = np.sqrt(-2 * np.log(((radial >> 1) | 1) / 2**31)) * np.where(radial & 1, -1, 1)
    angle = angular.astype(np.uint32).view(np.int32) / 2**31 * np.pi / 2
    return radius * np.cos(angle), radius * np.sin(angle)


def normals(seed, channel, steps, paths, size):
    """Shape (steps, paths, size). Row t − 1 is time t."""
    block, path, coordinate = np.ogrid[: -(-steps // 4), :paths, :size]
    a, b, c, d = philox((0, seed), (block, path, coordinate, 4 * channel))
    by_block = np.stack([*box_muller(a, b), *box_muller(c, d)], axis=1)
    return by_block.reshape(-1, paths, size)[:steps]


def words(seed, channel, steps, paths, size):
    """In the same shape."""
    block, path, coordinate = np.ogrid[: -(-steps // 4), :paths, :size]
    by_block = np.stack(philox((0, seed), (block, path, coordinate, 4 * channel)), axis=1)
    return by_block.reshape(-1, paths, size)[:steps]


def uniforms(*arguments):
    return ((words(*arguments) >> 1) | 1) / 2**31


def innovations(seed, joint, p, steps, paths):
    """ξ and ε, for a nonsingular joint covariance."""
    sizes = enumerate((p, len(joint) - p))
    unit = np.concatenate([normals(seed, i, steps, paths, size) for i, size in sizes], axis=2)
    return np.split(unit @ np.linalg.cholesky(joint).T, [p], axis=2)


def tracked(eps, gain, z=0.0):
    """z_1, …, z_T."""
    values = []
    for t, e in enumerate(eps, start=1):
        z = z + gain(t) * (e - z)
        values.append(z)
    return np.array(values)


def iterates(gradient, theta1, D, alpha, xi, b, beta=0.0, offset=0.0):
    """θ_1, …, θ_T. Row t of `xi` is ξ_{t+1}, and row t − 1 of `b` is b_t."""
    thetas, m = [np.broadcast_to(theta1, xi[0].shape)], 0
    for t in range(1, len(xi)):
        m = beta * m + (1 - beta) * (gradient(thetas[-1]) + xi[t] + b[t - 1])
        thetas.append(thetas[-1] - D * (t + offset) ** -alpha * m)
    return np.array(thetas)
