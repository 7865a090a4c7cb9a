//! `apache.*`

use anyhow::Result;
use brine_system::Exec;
use brine_system::apache::{ApacheName, Component};
use brine_wire::value::{Value, json};

use crate::exec::functions;

functions! {
    /// Returns whether a module is enabled.
    "apache.check_mod_enabled"(ctx, r#mod: ApacheName) {
        Component::Module.is_enabled(ctx, &r#mod)
    }

    /// Enables a module.
    "apache.a2enmod"(ctx, r#mod: ApacheName) {
        set(ctx, Component::Module, "Mod", &r#mod, true)
    }

    /// Disables a module.
    "apache.a2dismod"(ctx, r#mod: ApacheName) {
        set(ctx, Component::Module, "Mod", &r#mod, false)
    }

    /// Returns whether a site is enabled.
    "apache.check_site_enabled"(ctx, site: ApacheName) {
        Component::Site.is_enabled(ctx, &site)
    }

    /// Enables a site.
    "apache.a2ensite"(ctx, site: ApacheName) {
        set(ctx, Component::Site, "Site", &site, true)
    }

    /// Disables a site.
    "apache.a2dissite"(ctx, site: ApacheName) {
        set(ctx, Component::Site, "Site", &site, false)
    }

    /// Returns whether a configuration file is enabled.
    "apache.check_conf_enabled"(ctx, conf: ApacheName) {
        Component::Conf.is_enabled(ctx, &conf)
    }

    /// Enables a configuration file.
    "apache.a2enconf"(ctx, conf: ApacheName) {
        set(ctx, Component::Conf, "Conf", &conf, true)
    }

    /// Disables a configuration file.
    "apache.a2disconf"(ctx, conf: ApacheName) {
        set(ctx, Component::Conf, "Conf", &conf, false)
    }
}

fn set(
    ctx: &dyn Exec,
    component: Component,
    label: &str,
    name: &ApacheName,
    enables: bool,
) -> Result<Value> {
    component.set(ctx, name, enables)?;
    let (verb, done) = if enables { ("Enable", "enabled") } else { ("Disable", "disabled") };
    let mut report = json!({"Name": format!("Apache2 {verb} {label}")});
    report[label] = name.to_string().into();
    report["Status"] = format!("{label} {name} {done}").into();
    Ok(report)
}
