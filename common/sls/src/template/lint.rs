//! Finds the unsupported features that a template uses. The analysis is static, so it covers every
//! branch.

use brine_jinja::{Use, UseKind, is_unsupported_method};
use brine_wire::{Call, json};

use super::filters::DIALECT;
use super::loader::{self, Compiled};
use super::{Functions, PortableFunction, Templates, error};
use crate::tree::TreePath;

/// The grains that Salt finds on Linux and Brine does not.
const UNSUPPORTED_GRAINS: &str = "ca_truststore cwd fibre_channel_host fqdns gpus lvm num_gpus package \
    pid pythonpath zmqversion";

#[derive(Debug, Default, PartialEq)]
pub struct TemplateLint {
    pub unsupported: Vec<Unsupported>,
    /// The files that it imports or includes by a fixed name.
    pub imports: Vec<TreePath>,
    /// The functions that it names, each with its line.
    pub functions: Vec<(String, usize)>,
}

#[derive(Debug, PartialEq)]
pub struct Unsupported {
    /// `filter`, `test`, `method`, `function` or `grain`.
    pub kind: &'static str,
    pub name: String,
    pub line: usize,
}

impl Templates {
    /// Analyses a template. A missing file gives an empty result, and a syntax error fails.
    pub fn lint(&self, path: &TreePath, functions: &dyn Functions) -> anyhow::Result<TemplateLint> {
        let role = loader::Role::Outermost { is_sls: path.as_str().ends_with(".sls") };
        let compiled =
            self.0.cached(path).map_or_else(|| self.0.get(path, role), |known| Ok(Some(known)));
        let Some(compiled) =
            compiled.map_err(|why| error::to_render_error(&why, path, self.tree()))?
        else {
            return Ok(TemplateLint::default());
        };
        let lint = TemplateLint::of(&compiled, path.dir(), functions);
        // Compile the imports now, so that they are linted in this file's syntax. Their errors are
        // reported then.
        let role = loader::Role::Loaded(compiled.syntax.clone());
        lint.imports.iter().for_each(|import| drop(self.0.get(import, role.clone())));
        Ok(lint)
    }

    /// Analyses a template embedded in an SLS file, such as `contents`.
    pub fn lint_text(
        &self,
        text: &str,
        sls: &TreePath,
        functions: &dyn Functions,
    ) -> anyhow::Result<TemplateLint> {
        let compiled = Compiled::outermost(sls, text, &self.options().of_others)?;
        Ok(TemplateLint::of(&compiled, sls.dir(), functions))
    }
}

impl TemplateLint {
    fn of(compiled: &Compiled, directory: &str, functions: &dyn Functions) -> Self {
        let mut lint = Self::default();
        for Use { kind, name, line, .. } in &compiled.template.uses {
            if matches!(kind, UseKind::SaltFunction) && name.contains('.') {
                lint.functions.push((name.to_string(), *line as usize));
            }
            let (kind, is_unsupported) = match kind {
                UseKind::Filter => ("filter", DIALECT.filter(name).is_err()),
                UseKind::Test => ("test", DIALECT.test(name).is_err()),
                UseKind::Method => ("method", is_unsupported_method(name)),
                UseKind::SaltFunction => (
                    "function",
                    name.contains('.')
                        && PortableFunction::find(name).is_none()
                        && !functions.has(name),
                ),
                UseKind::Grain => ("grain", is_unsupported_grain(name, functions)),
                UseKind::Template => {
                    let directory = if loader::is_relative(name) { directory } else { "" };
                    lint.imports.extend(TreePath::new(&format!("{directory}/{name}")));
                    continue;
                }
            };
            lint.unsupported.extend(is_unsupported.then(|| Unsupported {
                kind,
                name: name.to_string(),
                line: *line as usize,
            }));
        }
        lint
    }
}

/// The grain counts as supported if the host's settings define it.
fn is_unsupported_grain(path: &str, functions: &dyn Functions) -> bool {
    let name = path.split(':').next().unwrap_or_default();
    let get = Call {
        function: "grains.get".into(),
        args: vec![json!(name).into(), json!(null).into()],
        kwargs: Vec::new(),
    };
    UNSUPPORTED_GRAINS.split_whitespace().any(|known| known == name)
        && !functions.call(&get).is_ok_and(|grain| !grain.is_null())
}
