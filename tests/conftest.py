# pytester forgets the modules that a test imported, and a second import would make second classes.
import npipeline.connectors
import npipeline.documents  # noqa: F401
