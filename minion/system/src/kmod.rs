//! Kernel modules: those that are loaded, and those that are loaded at boot.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use nix::sys::utsname::uname;
use serde::Serialize;

use crate::command::SystemCommand;
use crate::line_file::LineFile;
use crate::services::services;
use crate::{Exec, check_characters, checked_text};

checked_text!(
    /// The name of a kernel module.
    Module,
    |text| check_characters(text, "the name of a kernel module", "-_")
);

/// A line of `lsmod`.
#[derive(Serialize)]
pub struct Loaded {
    size: String,
    module: String,
    depcount: String,
    deps: Vec<String>,
}

pub fn lsmod(ctx: &dyn Exec) -> Result<Vec<Loaded>> {
    let parse = |line: &str| {
        let mut words = line.split_whitespace().map(String::from);
        let (module, size, depcount) = (words.next()?, words.next()?, words.next()?);
        let deps = words.next().unwrap_or_default();
        let deps = deps.split_terminator(',').map(String::from).collect();
        Some(Loaded { size, module, depcount, deps })
    };
    Ok(ctx.output(SystemCommand::new("lsmod"))?.lines().skip(1).filter_map(parse).collect())
}

pub fn loaded(ctx: &dyn Exec) -> Result<BTreeSet<String>> {
    Ok(lsmod(ctx)?.into_iter().map(|it| it.module).collect())
}

/// The modules that the running kernel has built in, or can load.
pub fn available() -> Result<BTreeSet<String>> {
    Ok(&listed_in("modules.builtin")? | &listed_in("modules.dep")?)
}

/// Reads one of depmod's indexes, whose lines begin with the path of a module.
fn listed_in(index: &str) -> Result<BTreeSet<String>> {
    let path = PathBuf::from("/lib/modules").join(uname()?.release()).join(index);
    let name = |line: &str| Some(canonical(line.split_once(".ko")?.0.rsplit('/').next()?));
    Ok(fs::read_to_string(path).unwrap_or_default().lines().filter_map(name).collect())
}

/// The kernel does not tell `-` from `_` in a module's name.
fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

/// These are Salt's files, so that its entries can still be removed.
fn boot_file(ctx: &dyn Exec) -> Result<LineFile> {
    match services(ctx) {
        Ok(_) => LineFile::open(ctx, "/etc/modules-load.d/salt_managed.conf"),
        Err(_) => LineFile::open(ctx, "/etc/modules"),
    }
}

fn module_of(line: &str) -> Option<String> {
    line.split_whitespace().next().filter(|word| !word.starts_with(['#', ';'])).map(canonical)
}

/// The modules that `persist` has added.
pub fn persistent(ctx: &dyn Exec) -> Result<BTreeSet<String>> {
    Ok(boot_file(ctx)?.lines.iter().filter_map(|line| module_of(line)).collect())
}

impl Module {
    pub fn is_in(&self, modules: &BTreeSet<String>) -> bool {
        modules.contains(&canonical(self))
    }

    /// Loads the module, with `persist` also at boot. Returns the modules that this changes, which
    /// include the ones that it depends on.
    pub fn load(&self, ctx: &dyn Exec, persist: bool, dry_run: bool) -> Result<BTreeSet<String>> {
        let mut changed = BTreeSet::new();
        if !self.is_in(&listed_in("modules.builtin")?) {
            let before = loaded(ctx)?;
            if !self.is_in(&before) && dry_run {
                changed.insert(canonical(self));
            } else if !self.is_in(&before) {
                ctx.output(SystemCommand::new("modprobe").args(["--", self]))?;
                changed = &loaded(ctx)? - &before;
            }
        }
        if persist {
            let mut file = boot_file(ctx)?;
            if !file.lines.iter().any(|line| module_of(line) == Some(canonical(self))) {
                let is_commented_out = |line: &str| {
                    line.strip_prefix('#').is_some_and(|it| canonical(it.trim()) == canonical(self))
                };
                file.set(&is_commented_out, self.to_string());
                changed.insert(canonical(self));
            }
            if !dry_run {
                file.save()?;
            }
        }
        Ok(changed)
    }

    /// Unloads the module. With `persist` its line in the boot file is removed, or with `comment`
    /// commented out. Returns the modules that this changes.
    pub fn remove(
        &self,
        ctx: &dyn Exec,
        persist: bool,
        comment: bool,
        dry_run: bool,
    ) -> Result<BTreeSet<String>> {
        ensure!(!self.is_in(&listed_in("modules.builtin")?), "it is built into the kernel");
        let mut is_changed = self.is_in(&loaded(ctx)?);
        if is_changed && !dry_run {
            ctx.output(SystemCommand::new("rmmod").args(["--", self]))?;
        }
        if persist {
            let mut file = boot_file(ctx)?;
            file.lines.retain_mut(|line| {
                let is_this = module_of(line) == Some(canonical(self));
                if is_this {
                    line.insert(0, '#');
                }
                comment || !is_this
            });
            is_changed |= file.is_changed();
            if !dry_run {
                file.save()?;
            }
        }
        Ok(is_changed.then(|| canonical(self)).into_iter().collect())
    }
}
