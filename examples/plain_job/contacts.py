"""Copies new contacts from an API into SQLite. It is a plain function, and does not import npipeline.

`sync_naively` passes an ordinary test. It saves its cursor before the page that the cursor passes,
so a failure between the two loses that page for good. `sync_atomically` is the fix.
"""


def new_contacts(api, database):
    [after] = database.execute("SELECT last_id FROM progress").fetchone()
    return api.get("/contacts", params={"after": after}).raise_for_status().json()


def sync_naively(api, database):
    while page := new_contacts(api, database):
        with database:
            database.execute("UPDATE progress SET last_id = :id", page[-1])
        with database:
            database.executemany("INSERT INTO contacts VALUES (:id, :name)", page)


def sync_atomically(api, database):
    while page := new_contacts(api, database):
        with database:
            database.execute("UPDATE progress SET last_id = :id", page[-1])
            database.executemany("INSERT INTO contacts VALUES (:id, :name)", page)
