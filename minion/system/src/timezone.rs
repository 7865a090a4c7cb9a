//! The host's time zone, and whether its hardware clock keeps UTC.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::command::SystemCommand;
use crate::filesystem::{Access, PathAt, PathLock, SymlinkMode};
use crate::line_file::LineFile;
use crate::services::services;
use crate::{Exec, check_characters, checked_text};

const LOCALTIME: &str = "/etc/localtime";
const ADJTIME: &str = "/etc/adjtime";

/// Older releases also name the zone in these files: Debian's in the first, and Red Hat's and
/// SUSE's in a variable of the second.
const NAME_FILE: &str = "/etc/timezone";
const VARIABLES_FILE: &str = "/etc/sysconfig/clock";
const VARIABLES: [&str; 2] = ["ZONE", "TIMEZONE"];

checked_text!(
    /// The name of a time zone, such as `Europe/Paris`.
    Zone,
    |text| {
        ensure!(!text.starts_with('/'), "{text:?} is a path, and not a time zone");
        check_characters(text, "a time zone", "-+_/")
    }
);

impl Zone {
    fn path(&self) -> PathBuf {
        Path::new("/usr/share/zoneinfo").join(&**self)
    }

    pub fn is_current(&self) -> bool {
        match linked_zone() {
            Some(name) => name == **self,
            None => {
                fs::read(LOCALTIME).is_ok_and(|rules| fs::read(self.path()).ok() == Some(rules))
            }
        }
    }

    pub fn set(&self, ctx: &dyn Exec) -> Result<()> {
        let path = self.path();
        let is_zone = fs::read(&path).is_ok_and(|rules| rules.starts_with(b"TZif"));
        ensure!(is_zone, "there is no time zone {self} in /usr/share/zoneinfo");
        let _lock = PathLock::acquire(ctx, LOCALTIME.as_ref(), SymlinkMode::NoFollow)?;
        // systemd also tells running programs. If it cannot, the link is enough for new ones.
        timedatectl(ctx, "set-timezone", self);
        if linked_zone().as_deref() != Some(&**self) {
            PathAt::resolve(LOCALTIME.as_ref(), SymlinkMode::NoFollow)?
                .create_symlink(&path, &Access::default())?;
        }
        let mut name_file = LineFile::open(ctx, NAME_FILE)?;
        if name_file.exists() {
            name_file.set(&is_name, self.to_string());
            name_file.save()?;
        }
        let mut variables = LineFile::open(ctx, VARIABLES_FILE)?;
        for name in VARIABLES {
            if variables.variable(name).is_some() {
                variables.set_variable(name, self);
            }
        }
        variables.save()
    }
}

pub fn current_zone(ctx: &dyn Exec) -> Result<String> {
    if let Some(name) = linked_zone() {
        return Ok(name);
    } else if !Path::new(LOCALTIME).exists() {
        return Ok("UTC".into());
    }
    let mut names = LineFile::open(ctx, NAME_FILE)?.lines;
    let variables = LineFile::open(ctx, VARIABLES_FILE)?;
    names.extend(VARIABLES.iter().filter_map(|name| variables.variable(name)).map(String::from));
    let mut zones = names.iter().filter_map(|name| Zone::try_from(name.trim().to_owned()).ok());
    zones.find(Zone::is_current).map(|zone| zone.0).with_context(|| {
        format!("{LOCALTIME} is not a link to a zone, and {NAME_FILE} does not name its zone")
    })
}

fn linked_zone() -> Option<String> {
    Some(fs::read_link(LOCALTIME).ok()?.to_str()?.split_once("zoneinfo/")?.1.to_owned())
}

fn is_name(line: &str) -> bool {
    !line.trim().is_empty() && !line.starts_with('#')
}

/// Returns whether systemd is running, and made the change.
fn timedatectl(ctx: &dyn Exec, verb: &str, value: &str) -> bool {
    services(ctx).is_ok_and(|systemd| !systemd.is_offline())
        && ctx.output(SystemCommand::new("timedatectl").args([verb, "--", value])).is_ok()
}

/// The time that the hardware clock keeps.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HardwareClock {
    #[serde(rename = "UTC")]
    Utc,
    #[serde(rename = "localtime")]
    Local,
}

impl HardwareClock {
    pub fn current(ctx: &dyn Exec) -> Result<Self> {
        let is_local = LineFile::open(ctx, ADJTIME)?.lines.get(2).is_some_and(|it| it == "LOCAL");
        Ok(if is_local { Self::Local } else { Self::Utc })
    }

    pub fn set(self, ctx: &dyn Exec) -> Result<()> {
        let (is_local, word) = if self == Self::Local { ("1", "LOCAL") } else { ("0", "UTC") };
        if timedatectl(ctx, "set-local-rtc", is_local) {
            return Ok(());
        }
        // The first two lines are the clock's drift and the time of its last calibration.
        let mut file = LineFile::open(ctx, ADJTIME)?;
        let missing = ["0.0 0 0.0", "0", ""].into_iter().skip(file.lines.len());
        file.lines.extend(missing.map(String::from));
        file.lines[2] = word.into();
        file.save()
    }
}
