//! The `pkg.group_*` functions, for dnf and yum.

use brine_runtime::arguments::Keywords;
use brine_runtime::config::OneOrMany;
use brine_system::packages::{Dnf, packages};
use brine_wire::value::{Map, Value, json};

use super::{changes, options};
use crate::exec::functions;

functions! {
    /// Lists the installed and the available groups of packages.
    "pkg.group_list"(ctx) { Dnf::new(ctx)?.groups() }

    /// Returns a group's members by type. With `expand=True`, those of an environment are packages
    /// instead of groups.
    "pkg.group_info"(ctx, name: String, #[serde(default)] expand: bool, kwargs: Keywords) {
        let group = Dnf::new(ctx)?.group(&name, expand, &options(ctx, kwargs)?)?;
        let mut all = json!(group.members);
        all["type"] = if group.is_environment { "environment group" } else { "package group" }.into();
        (all["group"], all["id"]) = (group.title.into(), group.id.into());
        all["description"] = group.description.into();
        Ok(all)
    }

    /// Returns which of a group's packages are `installed` and `not installed`, by type.
    "pkg.group_diff"(ctx, name: String, kwargs: Keywords) {
        let group = Dnf::new(ctx)?.group(&name, true, &options(ctx, kwargs)?)?;
        let inventory = packages(ctx)?.inventory()?;
        Ok(Value::from_iter(group.members.iter().map(|(kind, names)| {
            let (present, missing): (Vec<_>, Vec<_>) =
                names.iter().partition(|name| inventory.version(name).is_some());
            (*kind, json!({"installed": present, "not installed": missing}))
        })))
    }

    /// Installs the mandatory and default packages of groups, without those in `skip` and with those
    /// in `include`.
    "pkg.group_install"(
        ctx,
        name: OneOrMany<String>,
        #[serde(default)] skip: OneOrMany<String>,
        #[serde(default)] include: OneOrMany<String>,
        kwargs: Keywords,
    ) {
        let [names, skip, include] = [name, skip, include]
            .map(|list| Vec::from_iter(list.0.iter().flat_map(|it| it.split(',')).map(str::to_owned)));
        let (packages, options, mut all) = (packages(ctx)?, options(ctx, kwargs)?, Map::new());
        for name in names {
            let group = Dnf::new(ctx)?.group(&name, true, &options)?;
            let plan = group.plan(&*packages, &skip, &include, &options)?;
            plan.ensure_all_available()?;
            all.extend(changes(packages.install_all(&plan.steps, &options)?)?);
        }
        Ok(all)
    }
}
