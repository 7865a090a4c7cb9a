//! `timezone.*`

use brine_system::Exec;
use brine_system::command::SystemCommand;
use brine_system::timezone::{self, HardwareClock, Zone};

use crate::exec::functions;

functions! {
    /// Returns the host's time zone.
    "timezone.get_zone"(ctx) {
        timezone::current_zone(ctx)
    }

    /// Returns the time zone's current abbreviation, such as `CET`.
    "timezone.get_zonecode"(ctx) {
        ctx.output(SystemCommand::new("date").arg("+%Z"))
    }

    /// Returns the current offset from UTC, such as `+0100`.
    "timezone.get_offset"(ctx) {
        ctx.output(SystemCommand::new("date").arg("+%z"))
    }

    /// Sets the host's time zone.
    "timezone.set_zone"(ctx, timezone: Zone) {
        timezone.set(ctx).map(|()| true)
    }

    /// Returns whether this is the host's time zone.
    "timezone.zone_compare"(_, timezone: Zone) {
        Ok(timezone.is_current())
    }

    /// Returns whether the hardware clock keeps `UTC` or `localtime`.
    "timezone.get_hwclock"(ctx) {
        HardwareClock::current(ctx)
    }

    /// Makes the hardware clock keep `UTC` or `localtime`.
    "timezone.set_hwclock"(ctx, clock: HardwareClock) {
        clock.set(ctx).map(|()| true)
    }
}
