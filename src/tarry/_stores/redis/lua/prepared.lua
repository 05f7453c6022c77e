-- Returns the time, and the lock of each prepared transaction.
return { number_text(now), has_locks and call('HVALS', P .. 'prepared') or {} }
