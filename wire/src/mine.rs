//! The mine: what minions leave at a master for other minions to read.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MineUpdate {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MineQuery {}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MinePage {}
