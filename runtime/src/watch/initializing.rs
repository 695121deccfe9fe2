pub(crate) use crate::pending::waits as waiting_ranks;
