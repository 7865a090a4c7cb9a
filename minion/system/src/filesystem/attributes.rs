//! The file attributes that `chattr` sets, such as immutable and append-only.

use std::fmt::{self, Write};

use anyhow::{Context, Result, ensure};
use rustix::fs::{self, IFlags, OFlags};
use serde::Deserialize;

use super::{Kind, PathAt, PathContext};

/// Each attribute's letter and flag, in the order of `lsattr`.
const LETTERS: [(char, u32); 15] = [
    ('s', 0x1),
    ('u', 0x2),
    ('S', 0x8),
    ('D', 0x1_0000),
    ('i', IMMUTABLE),
    ('a', APPEND_ONLY),
    ('d', 0x40),
    ('A', 0x80),
    ('c', 0x4),
    ('j', 0x4000),
    ('t', 0x8000),
    ('T', 0x2_0000),
    ('e', EXTENTS),
    ('C', 0x80_0000),
    ('P', 0x2000_0000),
];

const IMMUTABLE: u32 = 0x10;
const APPEND_ONLY: u32 = 0x20;

/// The file system sets this one, and it is never removed.
const EXTENTS: u32 = 0x8_0000;

/// A set of attributes, written as their letters.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Attributes(u32);

impl TryFrom<String> for Attributes {
    type Error = anyhow::Error;

    fn try_from(letters: String) -> Result<Self> {
        letters.chars().try_fold(Self(0), |all, letter| {
            let known = LETTERS.iter().find(|it| it.0 == letter);
            Ok(Self(all.0 | known.with_context(|| format!("{letter:?} is not an attribute"))?.1))
        })
    }
}

impl fmt::Display for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        LETTERS.iter().filter(|it| self.0 & it.1 != 0).try_for_each(|it| f.write_char(it.0))
    }
}

impl Attributes {
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// These attributes without the ones that forbid replacing a file.
    pub fn writable(self) -> Self {
        self.without(Self(IMMUTABLE | APPEND_ONLY))
    }

    /// The attributes that a file with these has once `wanted` are set.
    pub fn replaced_by(self, wanted: Self) -> Self {
        Self(wanted.0 | self.0 & EXTENTS)
    }

    fn of(flags: IFlags) -> Self {
        Self(LETTERS.iter().map(|it| flags.bits() & it.1).sum())
    }
}

impl PathAt {
    pub fn attributes(&self) -> Result<Attributes> {
        let flags = fs::ioctl_getflags(self.open_for_attributes()?);
        flags.map(Attributes::of).path_context("read the attributes of", self)
    }

    pub fn set_attributes(&self, wanted: Attributes) -> Result<()> {
        let handle = self.open_for_attributes()?;
        let flags = fs::ioctl_getflags(&handle).path_context("read the attributes of", self)?;
        let old = Attributes::of(flags);
        let new = old.replaced_by(wanted);
        if new != old {
            self.ensure_no_foreign_hard_link(&fs::fstat(&handle)?.into())?;
            fs::ioctl_setflags(&handle, IFlags::from_bits_retain(flags.bits() & !old.0 | new.0))
                .path_context("set the attributes of", self)?;
            ensure!(self.attributes()? == new, "{self} cannot have the attributes `{wanted}`");
        }
        Ok(())
    }

    fn open_for_attributes(&self) -> Result<std::os::fd::OwnedFd> {
        let has_attributes = matches!(self.kind()?, Some(Kind::RegularFile | Kind::Directory));
        ensure!(has_attributes, "{self} is not a file or a directory");
        self.open_with(OFlags::RDONLY).path_context("open", self)
    }
}
