//! A real git repository, in which each commit replaces all files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Fleet, Outcome};

#[derive(Clone)]
pub struct Repository(PathBuf);

impl Repository {
    /// Creates a repository on the branch `main`.
    pub fn new(fleet: &Fleet, name: &str) -> Self {
        let repository = Self(fleet.dir().join(name));
        fs::create_dir(&repository.0).expect("the directory is created");
        repository.git(&["init", "--quiet", "--initial-branch=main"]);
        repository
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn url(&self) -> String {
        format!("file://{}", self.0.display())
    }

    /// Runs git, asserts success, and returns its trimmed stdout.
    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        let mut git = Command::new("git");
        git.current_dir(&self.0).env("GIT_CONFIG_GLOBAL", "/dev/null");
        git.args([
            "-c",
            "user.name=Test",
            "-c",
            "user.email=test@example.invalid",
            "-c",
            "gc.auto=0",
        ]);
        Outcome::of(git.args(arguments)).ok().stdout.trim().to_owned()
    }

    /// Commits exactly these files, and returns the commit id. The content `-> TARGET` creates a
    /// symlink.
    #[track_caller]
    pub fn commit(&self, files: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
        self.commit_with(&[], files)
    }

    /// Like [`commit`](Self::commit), but replaces the last commit, as a force-push would.
    #[track_caller]
    pub fn rewrite(&self, files: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
        self.commit_with(&["--amend"], files)
    }

    #[track_caller]
    fn commit_with(&self, flags: &[&str], files: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
        self.git(&["rm", "-rfq", "--ignore-unmatch", "."]);
        for (name, content) in files {
            let (path, content) = (self.0.join(name.as_ref()), content.as_ref());
            fs::create_dir_all(path.parent().unwrap_or(&self.0)).expect("the directory is created");
            match content.strip_prefix("-> ") {
                Some(target) => std::os::unix::fs::symlink(target, path),
                None => fs::write(path, content),
            }
            .expect("the file is written");
        }
        self.git(&["add", "--all"]);
        self.git(&[&["commit", "--quiet", "--allow-empty", "--message=Change"], flags].concat());
        self.git(&["rev-parse", "HEAD"])
    }
}
