"""Seeded inputs that are enough like real ones to take a trained model's usual paths."""

import numpy as np


def picture(random, batch, height, width):
    """A ruled page with blocks of colour on it, from 0 to 1."""
    pixels = random.uniform(0.9, 1, (batch, 3, height, width))
    rows, columns = max(height // 6, 4), max(width // 4, 4)
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            tall, wide = slice(top + rows // 3, top + 2 * rows // 3), random.integers(2, columns)
            pixels[..., tall, left + 2 : left + wide] *= random.uniform(0, 1, (batch, 3, 1, 1))
    pixels[..., ::rows, :] *= 0.1
    pixels[..., ::columns] *= 0.1
    return pixels.astype(np.float32)


def voice(random, batch, samples):
    """A wavering buzz over a hiss, at 16 kHz."""
    time = np.arange(samples) / 16000
    pitch = random.uniform(110, 220, (batch, 1)) + 25 * np.sin(3 * time)
    phase = 2 * np.pi * np.cumsum(pitch, axis=1) / 16000
    buzz = sum(np.sin(n * phase) / n for n in range(1, 12)) * (1.2 + np.sin(12 * time))
    return (0.1 * buzz + random.normal(0, 0.01, buzz.shape)).astype(np.float32)


def noise(random, *shape):
    return random.standard_normal(shape, dtype=np.float32)


def tokens(random, batch, length, vocabulary):
    return random.integers(1, vocabulary, (batch, length))


def lengths(batch, longest):
    """Each row is shorter than the one before."""
    return longest - np.arange(batch) * (longest // (batch + 2))


def mask(batch, length):
    return (np.arange(length) < lengths(batch, length)[:, None]).astype(np.int64)
