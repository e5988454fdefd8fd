"""The server's tables, beside the log's and in SQL that both databases take. Every call blocks.

They hold what the log has no place for: assistants, a card of metadata for each thread, the queue
of runs with their recent events, and crons. A thread's state is only ever in the log.

A transaction that concerns a thread's runs begins by updating its card, which serves as a lock.

`perdure._storage.served` deletes a thread's rows and encrypts sealed columns anew, so it must learn
of any new table or sealed column. So must `relocation` of any new table.
"""
