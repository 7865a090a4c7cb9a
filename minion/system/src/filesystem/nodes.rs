//! Creates hard links, named pipes and device files.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use rustix::fs::{self, AtFlags};
use serde::Deserialize;

use super::{Access, Kind, PathAt, PathContext, effects};

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum NodeType {
    #[serde(rename = "c")]
    Character,
    #[serde(rename = "b")]
    Block,
    #[serde(rename = "p")]
    Pipe,
}

/// A named pipe or a device file. A pipe has no use for the numbers.
#[derive(Clone, Copy)]
pub struct Node {
    pub node_type: NodeType,
    pub major: u32,
    pub minor: u32,
}

impl Node {
    pub fn label(self) -> &'static str {
        match self.node_type {
            NodeType::Character => "Character device",
            NodeType::Block => "Block device",
            NodeType::Pipe => "Fifo pipe",
        }
    }

    /// Whether the existing entry is this node.
    pub fn is_at(self, path_at: &PathAt) -> Result<bool> {
        let found = path_at.metadata()?;
        Ok(Kind::from_raw_mode(found.mode()) == self.kind()
            && (self.node_type == NodeType::Pipe || found.rdev() == self.device()))
    }

    /// Creates the node, which only its creator can open until it has its owner.
    pub fn create(self, path_at: &PathAt, access: &Access) -> Result<()> {
        let private = fs::Mode::from_raw_mode(0o600);
        fs::mknodat(&path_at.directory, &path_at.name, self.kind(), private, self.device())
            .path_context("create", path_at)?;
        effects::record(path_at.path(), "created");
        access.apply(path_at)
    }

    fn kind(self) -> Kind {
        match self.node_type {
            NodeType::Character => Kind::CharacterDevice,
            NodeType::Block => Kind::BlockDevice,
            NodeType::Pipe => Kind::Fifo,
        }
    }

    fn device(self) -> fs::Dev {
        fs::makedev(self.major, self.minor)
    }
}

impl PathAt {
    /// Whether this existing entry and `other` are two names of one file.
    pub fn is_hard_link_of(&self, other: &Self) -> Result<bool> {
        if !other.status()?.is_some_and(|it| it.kind != Kind::Directory && it.has_hard_links) {
            return Ok(false);
        }
        let (this, other) = (self.metadata()?, other.metadata()?);
        Ok((this.dev(), this.ino()) == (other.dev(), other.ino()))
    }

    /// Atomically creates a hard link at this path, or replaces what is there.
    pub fn create_hard_link(&self, target: &Self) -> Result<()> {
        self.replace_with(|link| {
            fs::linkat(
                &target.directory,
                &target.name,
                &link.directory,
                &link.name,
                AtFlags::empty(),
            )
            .path_context("make the link", self)
        })
    }
}
