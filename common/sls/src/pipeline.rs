//! Parses the renderer line of an SLS file, such as `#!jinja|yaml|gpg`.

use anyhow::{Result, bail};

const DEFAULT: &str = "jinja|yaml";

#[derive(Debug, Clone, Copy)]
pub(crate) struct Pipeline {
    /// The length of the renderer line, without its newline.
    pub(crate) shebang_bytes: usize,
    pub(crate) python: bool,
    pub(crate) jinja: bool,
    pub(crate) decrypts_text: bool,
    pub(crate) format: Format,
    pub(crate) decrypts_data: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Format {
    Yaml,
    Json,
    /// What `py` returns is the data.
    Python,
}

impl Pipeline {
    /// The first unsupported renderer that a file names.
    pub(crate) fn unknown_in(source: &str) -> Option<String> {
        let is_unknown = |name: &&str| !["jinja", "yaml", "json", "gpg", "py"].contains(name);
        stages(source, DEFAULT).1.into_iter().find(is_unknown).map(str::to_owned)
    }

    pub(crate) fn of(source: &str) -> Result<Self> {
        if let Some(name) = Self::unknown_in(source) {
            bail!(
                "the renderer `{name}` is not supported; Brine has jinja, yaml, json, gpg and py"
            );
        }
        let (shebang_bytes, names) = stages(source, DEFAULT);
        let mut names = names.into_iter().peekable();
        let mut takes = |name| names.next_if_eq(&name).is_some();
        let (jinja, python, mut decrypts_text) = (takes("jinja"), takes("py"), takes("gpg"));
        let mut format =
            if takes("yaml") { Some(Format::Yaml) } else { takes("json").then_some(Format::Json) };
        let mut decrypts_data = takes("gpg");
        if python && format.is_none() {
            format = Some(Format::Python);
            decrypts_data |= std::mem::take(&mut decrypts_text);
        }
        let (Some(format), None) = (format, names.next()) else {
            bail!(
                "the renderers must be yaml or json, with jinja or py before it and gpg on either side"
            );
        };
        // As in Salt, `py` runs the file as it is written, whatever comes before it.
        let (shebang_bytes, jinja) = if python { (0, false) } else { (shebang_bytes, jinja) };
        Ok(Self { shebang_bytes, python, jinja, decrypts_text, format, decrypts_data })
    }
}

/// The length of the renderer line, and the renderers that it or else `default` names.
pub(crate) fn stages<'a>(source: &'a str, default: &'a str) -> (usize, Vec<&'a str>) {
    let shebang = source.lines().next().and_then(|line| line.strip_prefix("#!"));
    let shebang = shebang.filter(|names| !names.starts_with('/'));
    let names = match shebang.unwrap_or(default).trim() {
        "yaml_jinja" => "jinja|yaml",
        "json_jinja" => "jinja|json",
        names => names,
    };
    (shebang.map_or(0, |names| "#!".len() + names.len()), names.split('|').map(str::trim).collect())
}
