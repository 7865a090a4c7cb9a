//! `debconf.*`

use std::collections::BTreeMap;

use anyhow::Result;
use brine_runtime::arguments::Rest;
use brine_sls::data;
use brine_system::download::download;
use brine_system::filesystem::TemporaryDirectory;
use brine_system::packages::debconf::{self, Selection};
use brine_wire::value::Value;

use crate::exec::{BlockingContext, functions};

functions! {
    /// Returns each package's questions, as lists of the name, the type and the answer.
    /// `fetchempty=False` leaves out those without an answer.
    "debconf.get_selections"(ctx, fetchempty: Option<bool>) {
        by_package(ctx, fetchempty.unwrap_or(true))
    }

    /// Returns one package's questions, or `None` if it has none.
    "debconf.show"(ctx, name: String) { Ok(by_package(ctx, true)?.remove(&name)) }

    /// Answers a question. Further arguments are further words of the answer.
    "debconf.set"(
        ctx,
        package: String,
        question: String,
        #[serde(rename = "type")] kind: String,
        value: String,
        args: Rest,
    ) {
        let mut value = args.0.iter().fold(value, |all, word| all + " " + &data::text(word));
        if kind == "boolean" {
            value.make_ascii_lowercase();
        }
        Selection::new(&package, &question, &kind, &value)?.set(ctx).map(|()| true)
    }

    /// Sets the answers in a file, whose lines are `PACKAGE QUESTION TYPE VALUE`.
    "debconf.set_file"(ctx, path: String, saltenv: Option<String>) {
        let url = match saltenv.filter(|_| path.starts_with("salt://") && !path.contains('?')) {
            Some(environment) => format!("{path}?saltenv={environment}"),
            None => path,
        };
        let directory = TemporaryDirectory::new()?;
        let file = directory.path().join("selections");
        download(ctx, &url, &file)?;
        debconf::set_file(ctx, &file).map(|()| true)
    }

    /// Like `debconf.set_file`, for a template with the variables of `defaults` and `context`.
    "debconf.set_template"(
        ctx,
        path: String,
        template: String,
        context: Option<BTreeMap<String, Value>>,
        defaults: Option<BTreeMap<String, Value>>,
        saltenv: Option<String>,
    ) {
        let directory = TemporaryDirectory::new()?;
        let file = directory.path().join("selections");
        let mut variables = defaults.unwrap_or_default();
        variables.extend(context.unwrap_or_default());
        let args = [path.into(), file.to_string_lossy().into(), template.into(), saltenv.into()];
        ctx.call_with("cp.get_template", args, variables.into_iter().map(|(name, it)| (name.into(), it)))?;
        debconf::set_file(ctx, &file).map(|()| true)
    }
}

fn by_package(
    ctx: &BlockingContext,
    with_empty: bool,
) -> Result<BTreeMap<String, Vec<[String; 3]>>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for Selection { package, question, kind, value } in debconf::selections(ctx)? {
        if with_empty || !value.is_empty() {
            all.entry(package).or_default().push([question, kind, value]);
        }
    }
    Ok(all)
}
