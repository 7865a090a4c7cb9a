//! Enables and disables Apache's modules, sites and configuration files, with `a2enmod` and its
//! relatives.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use crate::command::SystemCommand;
use crate::{Exec, check_characters, checked_text};

checked_text!(
    /// The name of a module, a site or a configuration file. The programs would expand a glob.
    ApacheName,
    |text| check_characters(text, "a name in Apache's configuration", "-_.+@:=,~")
);

#[derive(Clone, Copy, PartialEq)]
pub enum Component {
    Module,
    Site,
    Conf,
}

impl Component {
    /// The end of its programs' names.
    pub fn abbreviation(self) -> &'static str {
        match self {
            Self::Module => "mod",
            Self::Site => "site",
            Self::Conf => "conf",
        }
    }

    fn links(self) -> PathBuf {
        let plural = if self == Self::Conf { "" } else { "s" };
        format!("/etc/apache2/{}{plural}-enabled", self.abbreviation()).into()
    }

    /// The enabled modules, if they are listed in /etc/sysconfig/apache2, as on SUSE.
    fn sysconfig_modules(self, ctx: &dyn Exec) -> Result<Option<Vec<OsString>>> {
        if self != Self::Module
            || self.links().is_dir()
            || !PathBuf::from("/etc/sysconfig/apache2").exists()
        {
            return Ok(None);
        }
        let names = ctx.output(SystemCommand::new("a2enmod").arg("-l"))?;
        Ok(Some(names.split_whitespace().map(Into::into).collect()))
    }

    pub fn is_enabled(self, ctx: &dyn Exec, name: &ApacheName) -> Result<bool> {
        if let Some(modules) = self.sysconfig_modules(ctx)? {
            return Ok(modules.iter().any(|module| *module == **name));
        }
        let extension = if self == Self::Module { ".load" } else { ".conf" };
        let file = match name.ends_with(extension) || name.ends_with(".conf") {
            true => name.to_string(),
            false => format!("{name}{extension}"),
        };
        let is_link = |file: &str| self.links().join(file).is_symlink();
        // The programs accept `default` for `000-default`.
        Ok(is_link(&file) || self == Self::Site && is_link(&format!("000-{file}")))
    }

    /// Enables or disables `name`. Returns whether anything changed.
    pub fn set(self, ctx: &dyn Exec, name: &ApacheName, enables: bool) -> Result<bool> {
        let before = self.all_enabled(ctx)?;
        let program = format!("a2{}{}", if enables { "en" } else { "dis" }, self.abbreviation());
        ctx.output(SystemCommand::new(&program).arg(&**name))?;
        Ok(self.all_enabled(ctx)? != before)
    }

    fn all_enabled(self, ctx: &dyn Exec) -> Result<Vec<OsString>> {
        let links = self.links().read_dir().into_iter().flatten().flatten();
        let mut names = self
            .sysconfig_modules(ctx)?
            .unwrap_or_else(|| links.map(|it| it.file_name()).collect());
        names.sort();
        Ok(names)
    }
}
