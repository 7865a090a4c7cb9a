//! The command-line flags that both daemons share.

use std::ffi::CString;
use std::io::{self, Write};

use anyhow::Result;
use nix::unistd::{initgroups, setgid, setuid};

use super::Reloader;
use crate::cli::CommonFlags;
use crate::config::describe::Chapter;
use crate::config::{Paths, Role, Settings, describe};
use crate::logging::{LogConfig, Program};

// (A doc comment here would become each daemon's help.)
#[derive(Debug, clap::Args)]
pub struct DaemonFlags {
    #[command(flatten)]
    common: CommonFlags,
    /// Check the settings, and start nothing
    #[arg(long)]
    check_config: bool,
    /// Print a description, and start nothing
    #[arg(long, value_name = "WHAT", conflicts_with = "check_config")]
    describe: Option<Description>,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Description {
    /// A file of settings, with each one's help and default as a comment
    Settings,
    /// All settings and functions, in Markdown
    Reference,
}

impl DaemonFlags {
    /// Switches to the owner of a stopped daemon's files, to work on them. The default directories
    /// depend on the user, so they are resolved before the switch.
    pub fn start_as_owner(&self, role: Role) -> Result<(Settings, Paths)> {
        let settings = Settings::load(self.common.config_dir.as_deref(), role)?;
        let paths = Paths::new(&settings)?;
        let config_dir = Some(settings.dir().to_owned()).filter(|dir| dir.is_dir());
        become_owner(&paths)?;
        let flags = CommonFlags { config_dir, ..self.common.clone() };
        Ok((flags.start(role, Program::Client)?, paths))
    }

    /// Returns the settings to start the daemon with, or `None` after handling `--describe` or
    /// `--check-config`. `check` must read every section of the settings.
    pub fn start(
        self,
        role: Role,
        check: impl FnOnce(&Settings) -> Result<()>,
        chapters: fn() -> Vec<Chapter>,
    ) -> Result<Option<(Settings, Reloader)>> {
        let text = if let Some(description) = self.describe {
            let settings = Settings::empty(role);
            LogConfig::read(Program::Daemon, None, &settings)?;
            check(&settings)?;
            match description {
                Description::Settings => describe::default_file(&settings),
                Description::Reference => describe::reference(&settings, chapters()),
            }
        } else if self.check_config {
            let (settings, _) = self.start_as_owner(role)?;
            check(&settings)?;
            format!("The {role}'s settings in {} are good.\n", settings.dir().display())
        } else {
            let settings = self.common.start(role, Program::Daemon)?;
            let reloader = Reloader::new(self.common, role, &settings);
            return Ok(Some((settings, reloader)));
        };
        io::stdout().write_all(text.as_bytes())?;
        Ok(None)
    }
}

/// If run as root, switches to the daemon's user, who may not be able to read what root can.
fn become_owner(paths: &Paths) -> Result<()> {
    if let Some(user) = paths.non_root_owner() {
        initgroups(&CString::new(user.name)?, user.gid)?;
        setgid(user.gid).and_then(|()| setuid(user.uid))?;
    }
    Ok(())
}
