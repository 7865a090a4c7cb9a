//! The alternatives system, through dpkg's `update-alternatives` or Red Hat's program of that name.

use std::fs;

use anyhow::{Result, ensure};

use crate::command::SystemCommand;
use crate::line_file::check_line;
use crate::{Exec, check_characters, checked_text};

/// Where Debian, Red Hat and SUSE keep a file for each group. Its second line is the link.
const DATABASES: [&str; 3] =
    ["/var/lib/dpkg/alternatives", "/var/lib/alternatives", "/var/lib/rpm/alternatives"];

checked_text!(
    /// The name of a group of alternatives, such as `editor`.
    Group,
    |text| check_characters(text, "the name of an alternative", "-_.+:@")
);

checked_text!(
    /// The path of a group's link, or of one of its choices.
    Location,
    |text| {
        check_line(text)?;
        ensure!(text.starts_with('/'), "{text:?} is not an absolute path");
        Ok(())
    }
);

fn command(words: &[&str]) -> SystemCommand {
    SystemCommand::new("update-alternatives").args(words.iter().copied())
}

impl Group {
    /// The program's description of the group, or its message if there is no such group.
    pub fn display(&self, ctx: &dyn Exec) -> Result<String> {
        let output = ctx.run(command(&["--display", self]))?;
        output.ensure_finished()?;
        Ok(if output.stdout.is_empty() { output.stderr } else { output.stdout })
    }

    /// The choice that is in use.
    pub fn current(&self) -> Option<String> {
        Some(fs::read_link(format!("/etc/alternatives/{self}")).ok()?.to_string_lossy().into())
    }

    pub fn link(&self) -> Option<String> {
        let read = |directory: &&str| fs::read_to_string(format!("{directory}/{self}")).ok();
        DATABASES.iter().find_map(read)?.lines().nth(1).map(String::from)
    }

    pub fn has_choice(&self, ctx: &dyn Exec, path: &str) -> Result<bool> {
        let start = format!("{path} - ");
        Ok(self.display(ctx)?.lines().any(|line| line.starts_with(&start)))
    }

    pub fn is_automatic(&self, ctx: &dyn Exec) -> Result<bool> {
        let display = self.display(ctx)?;
        let status = display.lines().next().unwrap_or_default();
        Ok(status.ends_with(" - auto mode") || status.ends_with(" - status is auto."))
    }

    /// Like the other changes, this returns the program's output.
    pub fn install(
        &self,
        ctx: &dyn Exec,
        link: &Location,
        path: &Location,
        priority: i32,
    ) -> Result<String> {
        ctx.output(command(&["--install", link, self, path, &priority.to_string()]))
    }

    pub fn remove(&self, ctx: &dyn Exec, path: &Location) -> Result<String> {
        ctx.output(command(&["--remove", self, path]))
    }

    pub fn set(&self, ctx: &dyn Exec, path: &Location) -> Result<String> {
        ctx.output(command(&["--set", self, path]))
    }

    pub fn set_automatic(&self, ctx: &dyn Exec) -> Result<String> {
        ctx.output(command(&["--auto", self]))
    }
}
