//! The `cron.file` state.

use std::path::Path;

use anyhow::{Result, ensure};
use brine_sls::tree::Content;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::accounts::AccountName;
use brine_system::argument_types::Unsupported;
use brine_system::crontab::Crontab;
use brine_system::filesystem::describe_diff;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::super::file::text_source::TextSource;
use super::{has_crontab, user_or_root};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct File {
    name: String,
    source_hash: Option<String>,
    source_hash_name: Option<String>,
    user: Option<AccountName>,
    template: Option<String>,
    #[serde(default)]
    context: Map,
    replace: Option<bool>,
    #[serde(default)]
    defaults: Map,
    #[serde(default, rename = "backup")]
    _backup: Unsupported,
}

impl State<BlockingContext> for File {
    const NAME: &str = "cron.file";
    const HELP: &str = "Replaces a user's whole crontab with the source `name`. Other arguments are \
        variables of its template.";
    const EXTRA: ExtraArguments = ExtraArguments::PassedExcept(&["runas", "skip_verify", "umask"]);

    fn check(&self) -> Result<()> {
        ensure!(
            self.template.as_ref().is_none_or(|it| it == "jinja" || it == "py"),
            "`template` can only be jinja or py"
        );
        self.source(None).check()
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let user = user_or_root(self.user.clone())?;
        let old = match context.test && !has_crontab(&user)? {
            true => String::new(),
            false => Crontab::read(context.host, &user)?.text(),
        };
        if self.replace == Some(false) && !old.is_empty() {
            return Ok(Outcome::unchanged(format!("{user} has a crontab, and `replace` is off")));
        }
        let new = self.wanted(&user, context)?;
        if new.text() == old {
            return Ok(Outcome::unchanged(format!("The crontab of {user} is up to date")));
        }
        let bytes = |text: String| Content::Bytes(text.into_bytes().into());
        let changes = json!({"diff": describe_diff(&bytes(old), &bytes(new.text()))?});
        if context.test {
            let comment = format!("The crontab of {user} would be replaced");
            return Ok(Outcome::would_change(comment, changes));
        }
        new.install(context.host, &user)?;
        Ok(Outcome::changed(format!("The crontab of {user} was replaced"), changes))
    }
}

impl File {
    fn source(&self, variables: Option<Map>) -> TextSource<'_> {
        TextSource {
            source: &self.name,
            source_hash: self.source_hash.as_deref(),
            source_hash_name: self.source_hash_name.as_deref(),
            variables,
        }
    }

    fn wanted(&self, user: &AccountName, context: &Context<'_>) -> Result<Crontab> {
        let mut variables = Map::from_iter(context.extra.iter().cloned());
        variables.insert("user", user.to_string().into());
        variables.extend(self.defaults.clone().into_iter().chain(self.context.clone()));
        let source = self.source(self.template.is_some().then_some(variables));
        Ok(Crontab::parse(&source.read(&Path::new("/crontab").join(&**user), context)?))
    }
}
