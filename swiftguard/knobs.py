from swiftguard.runtime.shared.knobs import *
