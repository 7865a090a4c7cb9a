//! Kernel parameters, in `/proc/sys` and in the files that set them at boot.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use brine_wire::value::Map;

use crate::command::SystemCommand;
use crate::line_file::{Line, LineFile};
use crate::services::services;
use crate::{Exec, check_characters, checked_text};

checked_text!(
    /// The name of a kernel parameter.
    Parameter,
    |text| {
        check_characters(text, "a kernel parameter", "-_./:@+")?;
        let is_plain = relative_path(text).split('/').all(|part| !["", ".", ".."].contains(&part));
        ensure!(is_plain, "{text:?} is not a kernel parameter");
        Ok(())
    }
);

/// If the first separator is a dot, a slash stands for a dot, as in `net.ipv4.conf.eth0/1.tag`.
fn relative_path(name: &str) -> String {
    if name.chars().find(|it| matches!(it, '.' | '/')) == Some('/') {
        return name.into();
    }
    Vec::from_iter(name.split('.').map(|part| part.replace('/', "."))).join("/")
}

impl Parameter {
    fn path(&self) -> PathBuf {
        Path::new("/proc/sys").join(relative_path(self))
    }

    pub fn get(&self) -> Result<String> {
        let value = fs::read_to_string(self.path()).map_err(|error| self.error("read", error))?;
        Ok(value.trim_end().into())
    }

    pub fn assign(&self, value: &Line) -> Result<()> {
        let file = fs::File::options().write(true).open(self.path());
        // The kernel may take only the start of a value, and would ignore a second write.
        let line = format!("{value}\n");
        let written = file.and_then(|mut file| file.write(line.as_bytes()));
        let written = written.map_err(|error| self.error("set", error))?;
        ensure!(
            written >= value.trim_end().len(),
            "the kernel took only the start of the value for {self}"
        );
        Ok(())
    }

    fn error(&self, verb: &str, error: std::io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::NotFound => anyhow!("the kernel has no parameter {self}"),
            _ => anyhow!("cannot {verb} {self}: {error}"),
        }
    }

    /// Sets the value now and in `config`, and returns whether that changes anything. A value that
    /// the kernel refuses is not saved.
    pub fn persist(
        &self,
        ctx: &dyn Exec,
        value: &Line,
        config: Option<&Path>,
        dry_run: bool,
    ) -> Result<bool> {
        let mut file = LineFile::open(ctx, config.unwrap_or(default_config(ctx).as_ref()))?;
        let is_wanted = |other: &str| other.split_whitespace().eq(value.split_whitespace());
        let is_this =
            |name: &str| relative_path(name.trim_start_matches('-')) == relative_path(self);
        let mut last_first = file.lines.iter().rev().filter_map(|line| assignment(line));
        if !last_first.find(|(name, _)| is_this(name)).is_some_and(|(_, saved)| is_wanted(saved)) {
            let is_managed = |line: &str| assignment(line).is_some_and(|(name, _)| is_this(name));
            file.set(&is_managed, format!("{self} = {value}"));
        }
        let before = self.get().ok();
        let mut is_assigned = !before.as_deref().is_some_and(is_wanted);
        if is_assigned && !dry_run {
            self.assign(value)?;
            // The kernel may show the same value in another form, such as `1-2` for `1,2`.
            is_assigned = before.is_none() || before != self.get().ok();
        }
        if !dry_run {
            file.save().with_context(|| format!("{self} is set, but not for the next boot"))?;
        }
        Ok(is_assigned || file.is_changed())
    }
}

/// This is Salt's file, so that a host that Salt managed does not get a second one.
pub fn default_config(ctx: &dyn Exec) -> &'static str {
    match services(ctx).is_ok_and(|systemd| !systemd.is_offline()) {
        true => "/etc/sysctl.d/99-salt.conf",
        false => "/etc/sysctl.conf",
    }
}

/// The parameters that a file sets, or else all those of the running kernel.
pub fn show(ctx: &dyn Exec, config: Option<&Path>) -> Result<Map> {
    let text = match config {
        Some(path) => LineFile::open(ctx, path)?.lines.join("\n"),
        None => ctx.run(SystemCommand::new("sysctl").arg("-a"))?.stdout,
    };
    Ok(text.lines().filter_map(assignment).map(|(name, value)| (name, value.into())).collect())
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.trim().split_once('=')?;
    (!name.starts_with(['#', ';'])).then_some((name.trim(), value.trim()))
}
