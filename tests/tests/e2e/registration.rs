//! Inventories reach a master whole.
