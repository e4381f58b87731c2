//! A CronJob's schedule in its time zone, which is UTC unless it names another.

use flyball_api::{
    kinds::CronJob,
    schedule::{self, Schedule},
};
use jiff::{Timestamp, tz::TimeZone};

use super::Why;

/// Missed slots are counted no further than this.
pub const MANY_MISSED: usize = 100;

pub struct ZonedSchedule {
    schedule: Schedule,
    zone: TimeZone,
}

impl ZonedSchedule {
    pub(super) fn of(cron: &CronJob) -> Result<Self, Why> {
        let zone = cron.spec.time_zone.as_deref().map_or(Ok(TimeZone::UTC), schedule::time_zone);
        Ok(Self {
            schedule: cron
                .spec
                .schedule
                .parse::<Schedule>()
                .map_err(|error| Why::BadSchedule(error.to_string()))?,
            zone: zone.map_err(|error| Why::BadTimeZone(error.to_string()))?,
        })
    }

    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        self.schedule.next_after(time, &self.zone)
    }

    pub fn latest_by(&self, time: Timestamp) -> Option<Timestamp> {
        self.schedule.latest_at_or_before(time, &self.zone)
    }

    pub fn has_many_between(&self, start: Timestamp, end: Timestamp) -> bool {
        let slots = std::iter::successors(self.next_after(start), |slot| self.next_after(*slot));
        slots.take_while(|slot| *slot < end).nth(MANY_MISSED).is_some()
    }

    /// In RFC 3339, as the zone's clocks show it.
    pub fn write(&self, slot: Timestamp) -> String {
        match self.zone.to_offset(slot) {
            offset if offset.is_zero() => slot.to_string(),
            offset => slot.display_with_offset(offset).to_string(),
        }
    }
}
