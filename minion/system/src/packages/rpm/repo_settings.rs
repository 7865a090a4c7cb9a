//! Translates the arguments of `pkgrepo.managed` and `pkg.mod_repo` into options of a `.repo` file.

use anyhow::{Result, bail, ensure};
use brine_runtime::python;
use brine_wire::value::Value;

use super::repo_file::is_key;
use crate::packages::Kind;

/// The options that say where a repository is. It has one of them.
pub(super) const LOCATIONS: [&str; 3] = ["baseurl", "mirrorlist", "metalink"];

/// zypper's options, besides the locations.
const ZYPPER_OPTIONS: &str = "name enabled autorefresh keeppackages priority type path gpgcheck \
    repo_gpgcheck pkg_gpgcheck gpgkey";

/// The arguments that mean nothing in a `.repo` file. Most are for apt.
const NOT_OPTIONS: &str = "aptkey allow_insecure_key architectures clean_file comps consolidate \
    dist file gpgautoimport key_text key_url keyid keyserver ppa ppa_auth refresh refresh_db \
    saltenv signedby strict_config trusted uri";

#[derive(Default)]
pub struct RepoSettings {
    /// `None` removes the option.
    pub(super) options: Vec<(String, Option<String>)>,
    pub(super) comments: Vec<String>,
    /// zypper fetches the repository after a change, and trusts its key.
    pub(super) import_keys: bool,
    /// The arguments that have no effect.
    pub ignored: Vec<String>,
}

impl RepoSettings {
    pub fn new(kind: Kind, arguments: Vec<(String, Value)>) -> Result<Self> {
        let (mut settings, is_zypper) = (Self::default(), kind == Kind::Zypper);
        for (argument, mut value) in arguments {
            let key = match argument.as_str() {
                "basedir" | "copr" | "repo" | "root" => {
                    bail!("the argument `{argument}` is not supported")
                }
                "comments" => {
                    let lines = members(&value).join("\n");
                    let lines = lines.lines().map(|it| it.trim().trim_start_matches(['#', ' ']));
                    settings.comments =
                        lines.filter(|it| !it.is_empty()).map(str::to_owned).collect();
                    continue;
                }
                "gpgautoimport" if is_zypper => {
                    settings.import_keys = boolean(&value) == Some(true);
                    continue;
                }
                "disabled" => {
                    value = (boolean(&value) != Some(true)).into();
                    "enabled"
                }
                "humanname" => "name",
                "refresh" if is_zypper => "autorefresh",
                "cache" if is_zypper => "keeppackages",
                "url" if is_zypper => "baseurl",
                other => other,
            };
            let is_in = |list: &str| list.split(' ').any(|it| it == key);
            if is_in(NOT_OPTIONS)
                || is_zypper && !is_in(ZYPPER_OPTIONS) && !LOCATIONS.contains(&key)
            {
                settings.ignored.push(argument.clone());
            } else {
                ensure!(is_key(key), "{key:?} is not the name of a repository's option");
                settings.options.push((key.into(), option_text(key, &value)?));
            }
        }
        ensure!(
            !settings.comments.iter().any(|it| it.contains(char::is_control)),
            "`comments` has a control character"
        );
        settings.keep_one_location()?;
        Ok(settings)
    }

    fn keep_one_location(&mut self) -> Result<()> {
        let is_given = |key: &&str| self.options.iter().any(|it| it.0 == *key && it.1.is_some());
        match Vec::from_iter(LOCATIONS.into_iter().filter(is_given))[..] {
            [] => {}
            [given] => {
                let others = LOCATIONS.into_iter().filter(|it| *it != given);
                self.options.extend(others.map(|it| (it.into(), None)));
            }
            _ => bail!("only one of `baseurl`, `mirrorlist` and `metalink` can be given"),
        }
        Ok(())
    }
}

/// Reads a value in any of the forms that trees and `.repo` files use for true and false.
pub fn boolean(value: &Value) -> Option<bool> {
    match python::text(value).to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

fn members(value: &Value) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::Bool(it) => vec![u8::from(*it).to_string()],
        Value::Array(members) => members.iter().map(python::text).collect(),
        _ => vec![python::text(value)],
    }
}

/// The programs accept spaces between the members of a list, so a value always stays on its line.
fn option_text(key: &str, value: &Value) -> Result<Option<String>> {
    ensure!(!value.is_object(), "`{key}` cannot be a map");
    let text = members(value).join("\n");
    let text = Vec::from_iter(text.lines().map(str::trim)).join(" ");
    ensure!(
        !text.contains(|it: char| it.is_control() && it != '\t'),
        "`{key}` has a control character"
    );
    Ok(Some(text.trim().to_owned()).filter(|it| !it.is_empty()))
}
