//! The `apache_module`, `apache_site` and `apache_conf` states.

use anyhow::Result;
use brine_states::{Outcome, State};
use brine_system::apache::{ApacheName, Component};
use brine_wire::value::json;
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

macro_rules! apache_states {
    ($($type:ident = $name:literal, $component:ident, $enables:literal, $help:literal;)+) => {
        states!($($type),+);

        $(
            #[derive(Deserialize)]
            struct $type {
                name: ApacheName,
            }

            impl State<BlockingContext> for $type {
                const NAME: &str = $name;
                const HELP: &str = $help;

                fn apply(self, context: &Context<'_>) -> Result<Outcome> {
                    set(Component::$component, &self.name, $enables, context)
                }
            }
        )+
    };
}

apache_states! {
    ModuleEnabled = "apache_module.enabled", Module, true, "Enables an Apache module with a2enmod.";
    ModuleDisabled = "apache_module.disabled", Module, false, "Disables an Apache module with a2dismod.";
    SiteEnabled = "apache_site.enabled", Site, true, "Enables an Apache site with a2ensite.";
    SiteDisabled = "apache_site.disabled", Site, false, "Disables an Apache site with a2dissite.";
    ConfEnabled = "apache_conf.enabled", Conf, true, "Enables an Apache configuration file with a2enconf.";
    ConfDisabled = "apache_conf.disabled", Conf, false, "Disables an Apache configuration file with a2disconf.";
}

fn set(
    component: Component,
    name: &ApacheName,
    enables: bool,
    context: &Context<'_>,
) -> Result<Outcome> {
    let (text, done) = (name.to_string(), if enables { "enabled" } else { "disabled" });
    let changes = match enables {
        true => json!({"old": null, "new": text}),
        false => json!({"old": text, "new": null}),
    };
    if component.is_enabled(context.host, name)? != enables {
        if context.test {
            return Ok(Outcome::would_change(format!("{name} would be {done}"), changes));
        }
        // `a2enmod cgi` may choose cgid, and then there is never a link named cgi.
        if component.set(context.host, name, enables)? {
            return Ok(Outcome::changed(format!("{name} was {done}"), changes));
        }
    }
    Ok(Outcome::unchanged(format!("{name} is already {done}")))
}
