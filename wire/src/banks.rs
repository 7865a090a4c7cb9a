//! Banks: the bulk data that the masters of a cluster share without consensus.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BankName {
    Grains,
    Jobs,
    Mine,
    Pillar,
    ResourceGrains,
}

impl BankName {
    pub const ALL: [Self; 5] =
        [Self::Grains, Self::Jobs, Self::Mine, Self::Pillar, Self::ResourceGrains];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Grains => "grains",
            Self::Jobs => "jobs",
            Self::Mine => "mine",
            Self::Pillar => "pillar",
            Self::ResourceGrains => "resource_grains",
        }
    }
}

impl fmt::Display for BankName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
