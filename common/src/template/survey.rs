//! What a template names that Brine lacks. It is read from the syntax, so it covers every branch.

use brine_jinja::{Use, UseKind, is_unsupported_method};
use brine_wire::{Call, json};

use super::filters::DIALECT;
use super::loader::{self, Compiled};
use super::{Functions, Templates, error, salt};
use crate::tree::TreePath;

/// The functions of Salt's templates that are not supported.
const LACKING_FUNCTIONS: [&str; 3] = ["ifelse", "lipsum", "show_full_context"];

/// The grains that Salt finds on Linux and Brine does not.
const LACKING_GRAINS: &str = "ca_truststore cwd disks efi efi-secure-boot fibre_channel_host fqdn_ip4 \
    fqdn_ip6 fqdns gpus ip4_gw ip6_gw ip_gw kernelparams locale_info lvm master mdadm num_gpus package pid \
    ps pythonexecutable pythonpath pythonversion saltpath ssds systemd transactional zmqversion";

#[derive(Debug, Default, PartialEq)]
pub struct Survey {
    pub lacks: Vec<Lack>,
    /// The files that it imports or includes by a fixed name.
    pub imports: Vec<TreePath>,
}

#[derive(Debug, PartialEq)]
pub struct Lack {
    /// `filter`, `test`, `method`, `function` or `grain`.
    pub kind: &'static str,
    pub name: String,
    pub line: usize,
}

impl Templates {
    /// It is empty for a file that is absent, and an error for one with bad syntax.
    pub fn survey(&self, path: &TreePath, functions: &dyn Functions) -> anyhow::Result<Survey> {
        let compiled =
            self.0.known(path).map_or_else(|| self.0.get(path, None), |known| Ok(Some(known)));
        let Some(compiled) = compiled.map_err(|why| error::explain(&why, path, self.tree()))?
        else {
            return Ok(Survey::default());
        };
        let survey = Survey::of(&compiled, path.folder(), functions);
        // So that they are surveyed in this file's syntax. That is when a fault in one is reported.
        survey.imports.iter().for_each(|import| drop(self.0.get(import, Some(&compiled.syntax))));
        Ok(survey)
    }
}

impl Survey {
    /// Of a template that is written in an SLS file, such as `contents`.
    pub fn of_text(text: &str, sls: &TreePath, functions: &dyn Functions) -> anyhow::Result<Self> {
        Ok(Self::of(&Compiled::outermost(sls, text)?, sls.folder(), functions))
    }

    fn of(compiled: &Compiled, directory: &str, functions: &dyn Functions) -> Self {
        let mut survey = Self::default();
        for Use { kind, name, line, .. } in &compiled.template.uses {
            let (kind, is_lacking) = match kind {
                UseKind::Filter => ("filter", DIALECT.filter(name).is_err()),
                UseKind::Test => ("test", DIALECT.test(name).is_err()),
                UseKind::Method => ("method", is_unsupported_method(name)),
                UseKind::Function => ("function", LACKING_FUNCTIONS.contains(&&**name)),
                UseKind::SaltFunction => {
                    ("function", name.contains('.') && !salt::is_own(name) && !functions.has(name))
                }
                UseKind::Grain => ("grain", is_lacking_grain(name, functions)),
                UseKind::Template => {
                    let directory = if loader::is_relative(name) { directory } else { "" };
                    survey.imports.extend(TreePath::new(&format!("{directory}/{name}")));
                    continue;
                }
            };
            survey.lacks.extend(is_lacking.then(|| Lack {
                kind,
                name: name.to_string(),
                line: *line as usize,
            }));
        }
        survey
    }
}

/// A host may have been given the grain in its settings.
fn is_lacking_grain(path: &str, functions: &dyn Functions) -> bool {
    let name = path.split(':').next().unwrap_or_default();
    let get = Call {
        function: "grains.get".into(),
        args: vec![json!(name).into(), json!(null).into()],
        kwargs: Vec::new(),
    };
    LACKING_GRAINS.split_whitespace().any(|lacking| lacking == name)
        && !functions.call(&get).is_ok_and(|grain| !grain.is_null())
}
