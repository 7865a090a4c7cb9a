//! The grains.
