"""Augmentation of whole batches on their device, drawn per sample."""

from miniai.augment.mixing import CutMixCB, MixUpCB
from miniai.augment.transforms import RandCopy, RandCrop, RandErase, RandFlip, rand_copy, rand_erase

__all__ = ["CutMixCB", "MixUpCB", "RandCopy", "RandCrop", "RandErase", "RandFlip", "rand_copy", "rand_erase"]
