//! Writes a set of files so that all of them can be rolled back.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use brine_system::filesystem::{Access, Mode, PathAt, SymlinkMode, write_atomically};

#[derive(Default)]
pub(super) struct Undo(Vec<Previous>);

struct Previous {
    path: PathBuf,
    /// `None` if there was no file.
    content: Option<Vec<u8>>,
    /// The parent directories that did not exist, innermost first.
    directories: Vec<PathBuf>,
}

impl Undo {
    /// Writes a file and records its old content. New files and directories are world-readable,
    /// because apt drops root to read keys.
    pub(super) fn write(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        let content = read(path)?;
        let directories = path.ancestors().skip(1).take_while(|it| !it.exists());
        let directories = directories.map(Path::to_owned).collect();
        self.0.push(Previous { path: path.into(), content, directories });
        PathAt::create_parents(path, &Access { mode: Some(Mode(0o755)), ..Access::default() })?;
        write_atomically(path, bytes, 0o644)
    }

    /// Rolls back every file, even after a failure, and returns the first error.
    pub(super) fn restore(self) -> Result<()> {
        Vec::from_iter(self.0.iter().rev().map(Previous::restore)).into_iter().collect()
    }
}

impl Previous {
    fn restore(&self) -> Result<()> {
        match &self.content {
            content if *content == read(&self.path)? => {}
            Some(bytes) => write_atomically(&self.path, bytes, 0o644)?,
            None => PathAt::resolve(&self.path, SymlinkMode::Follow)?.remove()?,
        }
        // A directory that is no longer empty is kept.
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
