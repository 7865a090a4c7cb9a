//! Writes files so that all of them can be put back as they were.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};

use crate::filesystem::{Access, Link, Mode, Place, write_whole};

#[derive(Default)]
pub(super) struct Undo(Vec<Previous>);

struct Previous {
    path: PathBuf,
    /// `None` if there was no file.
    content: Option<Vec<u8>>,
    /// Those above it that did not exist, from the innermost.
    directories: Vec<PathBuf>,
}

impl Undo {
    /// A new file and its directories can be read by all, since apt drops root to read keys.
    pub(super) fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let content = read(path)?;
        let directories = path.ancestors().skip(1).take_while(|it| !it.exists());
        let directories = directories.map(Path::to_owned).collect();
        self.0.push(Previous { path: path.into(), content, directories });
        Place::make_way(path, &Access { mode: Some(Mode(0o755)), ..Access::default() })?;
        write_whole(path, bytes, 0o644)
    }

    /// It goes on after a failure, and returns the first.
    pub(super) fn restore(self) -> Result<()> {
        Vec::from_iter(self.0.iter().rev().map(Previous::restore)).into_iter().collect()
    }
}

impl Previous {
    fn restore(&self) -> Result<()> {
        match &self.content {
            content if *content == read(&self.path)? => {}
            Some(bytes) => write_whole(&self.path, bytes, 0o644)?,
            None => Place::of(&self.path, Link::Followed)?.remove()?,
        }
        // One that something else has used meanwhile stays.
        self.directories.iter().for_each(|directory| _ = fs::remove_dir(directory));
        Ok(())
    }
}

fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}
