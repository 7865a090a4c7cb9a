//! Parses the renderer line of an SLS file, such as `#!jinja|yaml|gpg`.

use anyhow::{Result, bail};

#[derive(Debug, Clone, Copy)]
pub(super) struct Pipeline {
    /// The length of the renderer line, without its newline.
    pub(super) shebang_bytes: usize,
    pub(super) jinja: bool,
    pub(super) decrypts_text: bool,
    pub(super) format: Format,
    pub(super) decrypts_data: bool,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Format {
    Yaml,
    Json,
}

impl Pipeline {
    /// The first unsupported renderer that a file names.
    pub(super) fn unknown_in(source: &str) -> Option<String> {
        let is_unknown = |name: &&str| !["jinja", "yaml", "json", "gpg"].contains(name);
        names(shebang(source)).find(is_unknown).map(str::to_owned)
    }

    pub(super) fn of(source: &str) -> Result<Self> {
        if let Some(name) = Self::unknown_in(source) {
            bail!("the renderer `{name}` is not supported; Brine has jinja, yaml, json and gpg");
        }
        let mut names = names(shebang(source)).peekable();
        let mut takes = |name| names.next_if_eq(&name).is_some();
        let (jinja, decrypts_text) = (takes("jinja"), takes("gpg"));
        let format =
            if takes("yaml") { Some(Format::Yaml) } else { takes("json").then_some(Format::Json) };
        let decrypts_data = takes("gpg");
        let (Some(format), None) = (format, names.next()) else {
            bail!(
                "the renderers must be yaml or json, with jinja before it and gpg on either side"
            );
        };
        let shebang_bytes = shebang(source).map_or(0, |names| "#!".len() + names.len());
        Ok(Self { shebang_bytes, jinja, decrypts_text, format, decrypts_data })
    }
}

fn shebang(source: &str) -> Option<&str> {
    source.lines().next()?.strip_prefix("#!").filter(|names| !names.starts_with('/'))
}

fn names(shebang: Option<&str>) -> impl Iterator<Item = &str> {
    let names = match shebang.map(str::trim) {
        None | Some("yaml_jinja") => "jinja|yaml",
        Some("json_jinja") => "jinja|json",
        Some(names) => names,
    };
    names.split('|').map(str::trim)
}
