"""What the pass `decode-images` traces."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def decode(
    files: Any,
    *,
    size: Sequence[int],
    channels: int,
    crop: float | None,
    method: str,
    antialias: bool,
    reverse: bool,
    scale: Sequence[float],
    shift: Sequence[float],
    order: Sequence[int] | None,
    shape: Sequence[int] | None,
    dtype: str,
) -> Any:
    """A batch of pictures of one `size`, each value times `scale` and plus `shift`."""

    def one(file: Any) -> Any:
        image = tf.io.decode_image(file, channels, expand_animations=False)
        image.set_shape([None, None, channels])
        return tf.image.resize(_middle(image, size, crop), size, method, antialias=antialias)

    def as_float(file: Any) -> Any:
        return tf.cast(one(file), tf.float32)

    images = tf.map_fn(as_float, files, fn_output_signature=tf.TensorSpec([*size, channels]))
    images = tf.reverse(images, [3]) if reverse else images
    images = images if set(scale) == {1} else images * tf.constant(scale, tf.float32)
    images = images if set(shift) == {0} else images + tf.constant(shift, tf.float32)
    images = images if order is None else tf.transpose(images, order)
    images = images if shape is None else tf.reshape(images, shape)
    is_whole = tf.as_dtype(dtype).is_integer
    return tf.saturate_cast(tf.round(images), dtype) if is_whole else tf.cast(images, dtype)


def _middle(image: Any, size: Sequence[int], share: float | None) -> Any:
    """That share of the largest middle part which has the proportions of `size`."""
    if share is None:
        return image
    whole, wanted = tf.shape(image)[:2], tf.constant(size, tf.float32)
    factor = share * tf.reduce_min(tf.cast(whole, tf.float32) / wanted)
    part = tf.clip_by_value(tf.cast(tf.round(factor * wanted), tf.int32), 1, whole)
    top, left = tf.unstack((whole - part) // 2)
    return image[top : top + part[0], left : left + part[1]]
