//! The first line of an SLS file, such as `#!jinja|yaml|gpg`.

use anyhow::{Result, bail};

#[derive(Debug, Clone, Copy)]
pub(super) struct Pipeline {
    /// The length of the line that names the renderers, without its end.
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
    pub(super) fn of(source: &str) -> Result<Self> {
        let first = source.lines().next().unwrap_or_default();
        let shebang = first.strip_prefix("#!").filter(|names| !names.starts_with('/'));
        let names = match shebang.map(str::trim) {
            None | Some("yaml_jinja") => "jinja|yaml",
            Some("json_jinja") => "jinja|json",
            Some(names) => names,
        };
        let names = Vec::from_iter(names.split('|').map(str::trim));
        if let Some(name) =
            names.iter().find(|name| !["jinja", "yaml", "json", "gpg"].contains(name))
        {
            bail!("the renderer `{name}` is not supported; Brine has jinja, yaml, json and gpg");
        }
        let mut names = names.into_iter().peekable();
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
        let shebang_bytes = shebang.map_or(0, |_| first.len());
        Ok(Self { shebang_bytes, jinja, decrypts_text, format, decrypts_data })
    }
}
