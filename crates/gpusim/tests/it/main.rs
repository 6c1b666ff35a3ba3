//! Tests of the simulator, through the safe form of its driver.

mod counters;
mod driver;
mod faults;
mod oracle;
mod rig;
